use super::*;

const ALB: &str = r#"h2 2026-03-01T00:00:09.000000Z app/lb/50dc 192.0.2.1:2817 10.0.0.1:80 0.000 9.001 0.000 200 200 34 366 "GET https://shop.example:443/a?q HTTP/2.0" "a b" AES TLSv1.2 arn:aws:x "Root=1-5" "shop.example" "arn:aws:y" 0 2026-03-01T00:00:00.000000Z "forward" "-" "-" "10.0.0.1:80" "200" "-" "-" TID_1"#;
const HAPROXY: &str = r#"192.0.2.1:33317 [01/Mar/2026:00:00:00.000] web~ app/s1 0/0/1/2/3 200 2750 - - ---- 1/1/1/1/0 0/0 "GET /a HTTP/1.1""#;
const ENVOY: &str = r#"[2026-03-01T00:00:00.000Z] "GET /a HTTP/1.1" 200 - 0 5 3 2 "192.0.2.1" "a b" "id" "shop.example" "10.0.0.1:80""#;

/// The format's name, whether it gives the host, and `GET /a` from 192.0.2.1 at midnight.
fn known() -> Vec<(&'static str, bool, String)> {
    let combined = format!(r#"192.0.2.1 - - {REST} "-" "a b""#);
    let istio = ENVOY.replace("200 - ", r#"200 - via_upstream - "-" "#).replace("192.0.2.1", "-");
    vec![
        ("common", false, format!("192.0.2.1 - - {REST}")),
        ("common", false, format!("192.0.2.1 ident ann {REST}")),
        ("combined", false, combined.clone()),
        ("combined", false, format!(r#"{combined} rt=0.1 uct="0.000""#)),
        ("nginx-main", false, format!(r#"{combined} "-""#)),
        ("vhost", true, format!("shop.example:443 {combined}")),
        ("vhost", true, format!(r#"shop.example {combined} "203.0.113.1""#)),
        ("forwarded-first", false, format!("203.0.113.1, 203.0.113.2 {combined}")),
        (
            "apisix",
            true,
            r#"192.0.2.1 - - [01/Mar/2026:00:00:00 +0000] shop.example "GET /a HTTP/1.1" 200 5 0.001 "-" "a b" 10.0.0.1:80, 10.0.0.2:80 502, 200 0.1, 0.1 "http://up/b""#.into(),
        ),
        ("ingress-nginx", false, format!("{combined} 80 0.001 [ns-web-80] [] 10.0.0.1:80 5 0.001 200 ab")),
        ("traefik", false, format!(r#"{combined} 7 "web@docker" "http://10.0.0.1:80" 3ms"#)),
        ("aws-alb", true, ALB.into()),
        ("envoy", true, ENVOY.into()),
        ("istio", true, format!("{istio} inbound|80|| 127.0.0.6:1 10.0.0.1:80 192.0.2.1:5 - default")),
        ("haproxy", false, HAPROXY.into()),
        ("haproxy", false, HAPROXY.replace("0/0 \"", "0/0 {a b|c} {} \"") + " 0/0/0/0/0 -/TLSv1.3/AES"),
    ]
}

#[test]
fn each_known_format_is_named_and_gives_its_client_time_path_and_host() {
    let policy = "rules: [{name: a, paths: /a, methods: GET, limits: 1/min},
        {name: b, hosts: shop.example, limits: 9/min}]";
    for (name, has_host, line) in known() {
        for option in [String::new(), format!(" --log-format {name}")] {
            let ran = replay(policy, twice(&line), &format!("{option} --json"));
            let report = ran.json();
            let formats = json!([{"format": name, "wrappers": [], "requests": 2}]);
            assert_eq!(report["formats"], formats, "{line}");
            assert_eq!(client(&ran), "192.0.2.1", "{line}");
            assert_eq!(report["rules"][1]["matched"] == 2, has_host, "{line}");
        }
        let ran = weir("suggest -", &[("-", line.as_bytes())]);
        ran.says("from 2026-03-01 00:00:00 to").says(&format!("Format: {name}.\n"));
    }
}

#[test]
fn apisixs_default_is_read() {
    let policy = "rules: [{name: a, hosts: api.example.com, paths: /login, limits: 1/min}]";
    replay(policy, include_str!("samples/apisix-default.log"), "").says("Matched 3 from 3 clients");
}

#[test]
fn a_port_after_a_bare_ipv6_address_is_not_part_of_it() {
    for line in [ALB, HAPROXY] {
        let line = line.replace("192.0.2.1", "2001:db8::1:2:3:4");
        let ran = replay(EACH, twice(&line), " --json");
        assert!(client(&ran).as_str().unwrap().starts_with("2001:db8::"), "{}", ran.out);
    }
}

#[test]
fn a_time_with_no_zone_is_read_in_the_zone_given() {
    replay(EACH, HAPROXY, "").says("1 request had a time with no zone, read as UTC");
    let ran = replay(EACH, HAPROXY, " --log-zone Asia/Tokyo");
    assert!(!ran.says("from 2026-02-28 15:00:00").out.contains("no zone"));
    let common = format!("192.0.2.1 - - {REST}").replace(" +0000", "");
    replay(EACH, &common, "").fails("give --log-zone");
    replay(EACH, &common, " --log-zone Europe/Paris").says("from 2026-02-28 23:00:00");
    replay(EACH, &common, " --log-zone Nowhere").fails("--log-zone takes");
}

#[test]
fn two_formats_that_fit_and_disagree_stop_it_and_are_named() {
    let log = include_str!("samples/apache-xff-then-peer.log");
    replay(BEHIND, log, "").fails("give --log-format forwarded-first, --log-format vhost");
    // A health check fits both too, and settles nothing.
    replay(BEHIND, format!("- 198.51.100.7 - - {REST}\n{log}"), "").fails("line 2: it fits both");
    replay(BEHIND, log, " --log-format forwarded-first").says("from 3 clients");
    replay(BEHIND, log, " --log-format vhost").says("from 1 client");
    replay(EACH, log, " --log-format forwarded-first").says("3 requests had an address in X-Forw");
}

#[test]
fn a_later_line_settles_which_of_two_formats_a_file_is_in() {
    let log = include_str!("samples/apache-xff-then-peer.log");
    let first = log.lines().next().unwrap();
    for (front, name, clients) in
        [("203.0.113.1, 192.0.2.1", "forwarded-first", 3), ("shop.example", "vhost", 1)]
    {
        let log = format!("{log}{}", first.replace("192.0.2.1", front));
        let report = replay(BEHIND, log, " --json").json();
        assert_eq!(report["formats"], json!([{"format": name, "wrappers": [], "requests": 4}]));
        assert_eq!(report["rules"][0]["clients"], clients);
    }
}

#[test]
fn a_format_of_ones_own_is_read_in_nginxs_syntax() {
    let cases = [
        (
            "$time_iso8601 $remote_addr $request $status $host",
            "2026-03-01T00:00:00+00:00 192.0.2.1 GET /a HTTP/1.1 200 shop.example",
        ),
        (
            "$remote_addr | $msec | $request_method | $scheme://$host$request_uri | $http_user_agent",
            "192.0.2.1 | 1772323200.000 | GET | https://shop.example/a?q | a b",
        ),
        (
            r"$time_local\t$upstream_addr\t${remote_addr}\t$request_method\t$uri$is_args$args\t$server_name",
            "01/Mar/2026:00:00:00 +0000\ta, b\t192.0.2.1\tGET\t/a?q\tshop.example",
        ),
        (
            "log_format mine escape=default '$upstream_addr $time_local $remote_addr '\n  \"\\\"$request\\\" $host ...\";",
            r#"10.0.0.1:80, 10.0.0.2:80 : unix:/s 01/Mar/2026:00:00:00 +0000 192.0.2.1 "GET /a HTTP/1.1" shop.example more"#,
        ),
        (
            r#"$remote_addr "$http_x_forwarded_for" $msec "$request" $host"#,
            r#"192.0.2.1 "unknown" 1772323200.000 "GET /a HTTP/1.1" shop.example"#,
        ),
        (
            r#"{"ua":"$http_user_agent","ip":"$remote_addr","at":"$msec","r":"$request","h":"$host"}"#,
            r#"{"ua":"\",\"ip\":\"x","ip":"192.0.2.1","at":"1772323200.0","r":"GET /a HTTP/1.1","h":"shop.example"}"#,
        ),
    ];
    let policy = "rules: [{name: a, hosts: shop.example, paths: /a, limits: 1/min}]";
    for (format, line) in cases {
        let ran = replay_as(format, policy, &format!("{line}\nweb-1  | {line}\n"));
        assert_eq!(client(&ran), "192.0.2.1", "{format}");
        assert_eq!(ran.json()["formats"][0]["format"], "custom");
    }
}

#[test]
fn a_format_that_cannot_work_says_what_it_lacks() {
    let log = line("192.0.2.1", 0, "/a", 200);
    for (format, cause) in [
        ("%h %l %u %t", "give one of common, combined"),
        ("$remote_addr $request", "it has no time"),
        ("$msec $request", "it has no client"),
        ("$msec $remote_addr $uri", "it has no request"),
        ("$msec$remote_addr $request", "nothing separates $msec from $remote_addr"),
        ("${msec $remote_addr", "not closed"),
        ("'$msec", "not closed"),
        ("$remote_addr - - [$time_local] \"$request\" $status", "line 1: it does not fit"),
        ("haproxy", "line 1: it does not fit"),
    ] {
        replay_as(format, EACH, &log).fails(cause);
    }
    let ran = replay_as("$msec$\u{1b}[2J", EACH, &log);
    assert!(!ran.ok && !ran.err.contains('\x1b'));
}

#[test]
fn no_damage_to_a_line_stops_the_rest_from_being_read() {
    let mut random = fastrand::Rng::with_seed(1);
    let marks = ["\"", "\\", " ", ",", ":", "[", "] ", "é", "|", "-", "/", ""];
    let mut log = line("192.0.2.1", 0, "/a", 200).repeat(500);
    for (_, _, line) in known() {
        for _ in 0..300 {
            let (from, mark) = (random.usize(..line.len()), marks[random.usize(..marks.len())]);
            let to = random.usize(from..=line.len().min(from + 40));
            log += &format!("{}{mark}{}\n{}{mark}\n", &line[..from], &line[to..], &line[..from]);
        }
    }
    assert!(counts(&replay(BEHIND, log, " --json"))[0] >= 500);
}

#[test]
fn a_format_that_grows_within_a_file_gives_its_new_fields() {
    let combined = format!(r#"198.51.100.8 - - {REST} "-" "-""#);
    let log = twice(&format!("198.51.100.7 - - {REST}")).repeat(2)
        + &twice(&combined).repeat(3)
        + &twice(&format!(r#"{combined} 0.1 "192.0.2.1""#).replace("/a", "/b"));
    let ran = replay(BEHIND, log, "");
    ran.says("common (4 requests)").says("combined (6 requests)").says("192.0.2.1: 1 of 2");
}
