//! How `replay` and `suggest` read logs.

mod clients;
mod formats;
mod requests;
mod wrappers;

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use super::*;

const ONE: &str = "rules: [{name: a, paths: /a, methods: GET, limits: 1/min}]";

fn counts(ran: &Ran) -> [u64; 3] {
    ["requests", "refused", "skipped_lines"].map(|field| ran.json()[field].as_u64().unwrap())
}

/// Refuses every request of a client but the first, so that the report names the client.
const EACH: &str = "rules: [{name: a, limits: 1/min}]";
const BEHIND: &str = "client_ip: {trusted_proxies: 198.51.100.0/24}
rules: [{name: a, limits: 1/min}]";
/// What follows the user in Common Log Format.
const REST: &str = r#"[01/Mar/2026:00:00:00 +0000] "GET /a HTTP/1.1" 200 5"#;

/// Replays `log` in a format of the user's, which may hold spaces.
fn replay_as(format: &str, policy: &str, log: &str) -> Ran {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("p"), policy).unwrap();
    fs::write(dir.path().join("log"), log).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.args(["replay", "p", "log", "--json", "--log-format", format]);
    let output = command.current_dir(&dir).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Ran { ok: output.status.success(), out, err, dir }
}

fn twice(line: &str) -> String {
    format!("{line}\n{line}\n")
}

/// The client that was refused most.
#[track_caller]
fn client(ran: &Ran) -> Value {
    ran.json()["rules"][0]["hit_most"][0]["client"].clone()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_format_gives_the_same_client_time_and_path() {
    let forms = [
        r#"2001:db8::1 - - [01/Mar/2026:00:00:00 +0000] "GET /a HTTP/1.1" 200 -"#,
        r#"Mar  1 00:00:00 web1 nginx[7]: 2001:db8::1 - ann [01/Mar/2026:00:00:00 +0000] "GET /a HTTP/1.1" 200 5"#,
        r#"web-1  | 2001:db8::1 - - [01/Mar/2026:00:00:00 +0000] "GET /a HTTP/1.1" 200 5"#,
        r#"{"ClientHost":"203.0.113.1,2001:db8::1","DownstreamStatus":200,"RequestMethod":"GET","RequestPath":"/a","time":"2026-03-01T00:00:00Z"}"#,
        r#"2001:db8::2 - j [x] doe [28/Feb/2026:19:00:00 -0500] "GET /a?q=\" 404 HTTP/2.0" 200 5 "-" "a \"b\"""#,
        r#"shop.example:443 2001:db8::1 - - [01/Mar/2026:05:30:00 +0530] "HEAD //a" 200 5 "-" "-""#,
        r#"2001:db8::1 - - [01/Mar/2026:00:00:00 +0000] "GET http://shop.example/a?x y"z HTTP/1.0" 200 5"#,
        r#"{"time_local":"01/Mar/2026:00:00:00 +0000","remote_addr":"2001:db8::1","request":"GET \/a HTTP/1.1","status":"200"}"#,
        r#"{"time_iso8601":"2026-03-01T01:00:00+01:00","remote_addr":"2001:db8::1","request_method":"GET","uri":"/b","request_uri":"/a","status":200}"#,
        r#"{"ts":1772323200.0,"request":{"remote_ip":"10.0.0.1","client_ip":"2001:db8::1","method":"GET","uri":"/a","headers":{"A":["b"]},"tls":{"resumed":false}},"status":200,"resp_headers":{"status":["x"]}}"#,
        r#"{"ts":1772323200000,"request":{"remote_addr":"[2001:db8::1]:5","method":"GET","uri":"/a"},"status":200}"#,
        r#"{"ClientAddr":"10.0.0.1:5","ClientHost":"2001:db8::1","DownstreamStatus":200,"RequestMethod":"GET","RequestPath":"/a","StartUTC":"2026-03-01T00:00:00.000000001Z","time":"2026-03-01T00:09:00Z"}"#,
    ];
    for form in forms {
        for (second, refused) in [(59, 1), (60, 0)] {
            let log = format!("{form}\n{}", line("2001:db8::1", second, "/a", 200));
            assert_eq!(counts(&replay(ONE, log, " --json")), [2, refused, 0], "{form}");
        }
    }
}

#[test]
fn a_log_as_people_save_it_gives_the_same_result() {
    let clean = [0, 30, 60].map(|second| line("192.0.2.1", second, "/a", 200)).concat();
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (front, back) = clean.split_at(70);
    let forms = [
        format!("\u{feff}{}", clean.replace('\n', " \r\n\r\n")).into_bytes(),
        clean.trim_end().into(),
        clean.lines().rev().collect::<Vec<_>>().join("\n").into(),
        clean.replace("/a", "/a?\0").bytes().map(|it| if it == 0 { 0xe9 } else { it }).collect(),
        utf16,
        [gzip(front), gzip(back)].concat(),
    ];
    for form in forms {
        assert_eq!(counts(&replay(ONE, &form, " --json")), [3, 1, 0], "{form:?}");
        let piped = weir("replay p - --json", &[("p", ONE.as_bytes()), ("-", &form)]);
        assert_eq!(counts(&piped), [3, 1, 0]);
    }
}

#[test]
fn lines_that_end_in_a_carriage_return_alone_are_not_read_as_one_request() {
    replay(ONE, burst("192.0.2.1", 0, 3).replace('\n', "\r"), "").fails("LF or CRLF");
}

#[test]
fn several_logs_merge_by_time_and_a_line_too_late_to_place_is_counted() {
    let day = |from: u32, to: u32| {
        (from..to).map(|n| line("192.0.2.1", n / 3, "/a", 200)).collect::<String>()
    };
    // One line from the future must not hold its file back.
    let stray = line("192.0.2.9", 0, "/a", 200).replace("2026", "2036");
    let (old, new) = (stray + &day(0, 900), day(900, 216_000));
    let files =
        [("p", ONE.as_bytes()), ("old", old.as_bytes()), ("new", new.as_bytes()), ("empty", b"")];
    assert_eq!(counts(&weir("replay p empty new old --json", &files)), [216_001, 214_800, 0]);
    replay(ONE, new + &old, "").says("Skipped 900 lines").says("too far out of order");
}

#[test]
fn unreadable_lines_are_counted_and_the_first_shown_by_number() {
    let good = line("192.0.2.1", 0, "/a", 200);
    let bad = [
        "junk\n".into(),
        "{\"a\":\n".into(),
        good.replace("Mar", "Mrz"),
        good.replace("GET /a HTTP/1.1", "-"),
        good.replace("/a", &"/a".repeat(40_000)),
        "x\n".into(),
    ];
    let log = format!("{good}{}{good}", bad.concat());
    assert_eq!(counts(&replay(ONE, &log, " --json")), [2, 1, 6]);
    let ran = replay(ONE, &log, "");
    ran.says("log, line 2: it is not in Common").says("line 6: it is longer than 64 KiB");
    assert!(!ran.out.contains("line 7"));

    replay(ONE, "", "").fails("no request");
    replay(ONE, &gzip(&good.repeat(99))[..60], "").fails("cannot read log");
    weir("suggest a b", &[("a", good.as_bytes()), ("b", b"junk")]).fails("b: no line is readable");
    weir("suggest absent", &[]).fails("cannot read absent");
}

#[test]
fn logged_headers_and_hosts_reach_the_policy() {
    let policy = "client_ip: {trusted_proxies: 10.0.0.0/8}\nrules: [{name: a, limits: 1/min}]";
    let via = |client| {
        line("10.0.0.1", 0, "/", 200).replace('\n', &format!(" \"-\" \"curl\" \"{client}\"\n"))
    };
    let log = ["192.0.2.1", "192.0.2.2", "192.0.2.2"].map(via).concat();
    replay(policy, &log, "").says("192.0.2.2: 1 of 2 refused");
    let router = via("web@docker");
    replay(policy, &router, "").says("Not exercised: the header x-forwarded-for");
    weir("suggest - --behind 10.0.0.0/8", &[("-", router.as_bytes())]).fails("no line has");
    assert_eq!(
        weir("suggest log --behind 10.0.0.0/8 --json", &[("log", log.as_bytes())]).json()["clients"],
        2
    );

    let policy = "rules: [{name: a, hosts: shop.example, key: 'header:x-api-key', limits: 1/min}]";
    let base = r#""time":"2026-03-01T00:00:00Z","remote_addr":"192.0.2.1","status":200"#;
    let log = [
        r#""request":"GET / HTTP/1.1","host":"shop.example","http_x_api_key":"MARKER-0123456789-abcd""#,
        r#""request":{"method":"GET","uri":"/","host":"shop.example:443","headers":{"X-Api-Key":["MARKER-0123456789-abcd"]}}"#,
        r#""RequestMethod":"GET","RequestPath":"/","RequestHost":"shop.example","request_X-Api-Key":"MARKER-0123456789-abcd""#,
    ];
    let log = log.map(|fields| format!("{{{base},{fields}}}\n")).concat();
    replay(policy, &log, "").says("key 1 (...abcd): 2 of 3 refused");
    assert!(!replay(policy, &log, " --json").out.contains("MARKER"));
}
