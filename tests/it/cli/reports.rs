use serde_json::json;

use super::*;

#[test]
fn replay_shows_what_each_algorithm_lets_through_at_a_seam() {
    let log = burst("192.0.2.1", 59, 15) + &burst("192.0.2.1", 60, 15) + &burst("192.0.2.2", 60, 1);
    let cases =
        [("sliding-log", 0, 20, 10), ("fixed-window", 0, 10, 20), ("leaky-bucket", 1, 28, 2)];
    for (algorithm, delayed, refused, most) in cases {
        // The store is never dialled, and its variable never read.
        let policy = format!(
            "store: {{redis_env: WEIR_UNSET}}\nrules: [{{name: a, limits: 10/min, algorithm: {algorithm}}}]"
        );
        let report = replay(&policy, &log, " --json").json();
        let rule = &report["rules"][0];
        let found = [
            &report["refused"],
            &rule["matched"],
            &rule["delayed"],
            &rule["most_through"][0]["most"],
        ];
        assert_eq!(found, [refused, 31, delayed, most], "{algorithm}");
        assert_eq!(
            rule["hit_most"],
            json!([{"client": "192.0.2.1", "requests": 30, "refused": refused}])
        );
    }
}

#[test]
fn replay_follows_statuses_dry_runs_and_refunds_between_rules() {
    let policy = "rules:
      - {name: all, limits: 5/min}
      - {name: trial, limits: 1/min, dry_run: true}
      - {name: login, paths: /login, limits: 2/min, count_statuses: 401}";
    let logins =
        [200, 200, 401, 401, 200, 200].map(|status| line("192.0.2.1", 0, "/login", status));
    let report = replay(policy, logins.concat() + &burst("192.0.2.1", 0, 2), " --json").json();
    assert_eq!([0, 1, 2].map(|at| &report["rules"][at]["refused"]), [1, 6, 2]);
    assert_eq!([&report["refused"], &report["rules"][1]["refused_earlier"]], [3, 1]);
}

#[test]
fn replay_says_what_a_log_cannot_exercise() {
    let policy = "rules:
      - {name: a, key: 'header:x-api-key', limits: 1/min}
      - {name: b, concurrency: {max: 1}, breaker: {}}
      - {name: c, hosts: shop.example, limits: 1/min}
      - {name: d, key: user, limits: 1/min}";
    let ran = replay(policy, burst("192.0.2.1", 0, 3), "");
    for text in [
        "refuses 0 ",
        "the header x-api-key",
        "concurrency cap",
        "circuit breaker",
        "its hosts",
        "the key user",
    ] {
        ran.says(text);
    }
}

#[test]
fn log_text_stays_text_and_the_chart_replaces_no_log() {
    let (policy, client) = ("rules: [{name: '<a>', limits: 1/min}]", "<b>\x1b[2J\u{202e}.example");
    let log = burst(client, 0, 3) + &burst("other.example", 7_200, 1);
    let ran = replay(policy, &log, " --chart c.svg");
    ran.says(r"<b>\u{1b}[2J\u{202e}.example: 2 of 3 refused").says("from 2 clients");
    let chart = fs::read_to_string(ran.dir.path().join("c.svg")).unwrap();
    for (text, is_there) in [
        ("2 admitted", true),
        ("2 refused", true),
        ("per 1m", true),
        ("01:00 UTC", true),
        ("<b>", false),
        ("<a>", false),
    ] {
        assert_eq!(chart.contains(text), is_there, "{text}");
    }
    replay(policy, &log, " --chart log").fails(".svg");
}

#[test]
fn suggest_gives_nearest_rank_percentiles_of_sliding_peaks() {
    // Client n makes n requests across a minute's seam, and one more a whole minute later.
    let of = |n: usize| {
        let client = format!("192.0.2.{n}");
        burst(&client, 59, n - n / 2) + &burst(&client, 60, n / 2) + &burst(&client, 120, 1)
    };
    let log: String = (1..=150).map(of).collect();
    let files = [("log", log.as_bytes())];
    let report = weir("suggest log --window 1min --json", &files).json();
    assert_eq!(
        ["clients", "p50", "p90", "p99", "max"].map(|it| &report[it]),
        [150, 75, 135, 149, 150]
    );
    assert_eq!(report["limit"], "298/min");
    assert_eq!(report["histogram"][7], json!({"from": 128, "to": 255, "clients": 23}));
    weir("suggest log --multiple 1", &files)
        .says("149/min")
        .says("touched 1 client")
        .says("192.0.2.150");
    assert_eq!(weir("suggest log --window 1s --json", &files).json()["max"], 75);
    weir("suggest log --window 0s", &files).fails("out of range");
}
