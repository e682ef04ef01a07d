use super::*;

#[test]
fn a_request_in_caddys_error_log_and_its_access_log_counts_once() {
    let log = include_str!("samples/caddy-error-twice.log");
    assert_eq!(counts(&replay(EACH, log, " --json")), [1, 0, 0]);
    let named =
        log.replace("log.access", "log.access.log0").replace("log.error", "handlers.rewrite");
    replay(EACH, named, "").says("1 request,").says("1 line of Caddy's other logs");
    replay(EACH, log.lines().next().unwrap(), "").fails("Turn on the access log");
}

#[test]
fn a_request_written_in_two_formats_counts_once() {
    let json = r#"{"msec":1772323200.5,"remote_addr":"192.0.2.1","request":"GET /a","status":200}"#;
    let pair = format!("192.0.2.1 - - {REST}\n{json}\n");
    let ran = replay(EACH, pair.repeat(200), "");
    ran.says("200 requests,").says("200 requests appeared in two formats");
}

#[test]
fn a_file_given_twice_is_read_once_and_a_copy_is_pointed_out() {
    let log = burst("192.0.2.1", 0, 3);
    let files = [("a", log.as_bytes()), ("a.gz", &gzip(&log))];
    weir("suggest a ./a", &files).says("3 requests,").says("./a was given twice");
    weir("suggest a a.gz", &files).says("a and a.gz begin with the same line");
}

#[test]
fn requests_with_no_status_are_read_and_match_no_listed_status() {
    let mut lines = ["-", "0", "000", "-1"]
        .map(|it| format!("192.0.2.1 - - {REST}").replace("200", it))
        .to_vec();
    for status in [r#","status":0"#, r#","status":"""#, r#","status":null"#, ""] {
        lines.push(format!(r#"{{"msec":1,"remote_addr":"192.0.2.1","request":"GET /a"{status}}}"#));
    }
    let all = "[2xx, 3xx, 4xx, 5xx]";
    let policy = format!(
        "rules: [{{name: a, limits: 1/min, count_statuses: {all}}},
            {{name: b, limits: 1/min, refund_statuses: {all}}}]"
    );
    for line in lines {
        let report = replay(&policy, twice(&line), " --json").json();
        assert_eq!([0, 1].map(|at| &report["rules"][at]["refused"]), [0, 1], "{line}");
        assert!(report["notes"][0].as_str().unwrap().starts_with("2 requests had no status"));
    }
}

#[test]
fn the_path_is_the_one_that_the_client_sent() {
    let line = |fields: &str| {
        twice(&format!(r#"{{"msec":1,"remote_addr":"192.0.2.1","status":200,{fields}}}"#))
    };
    for fields in [
        r#""request_method":"GET","uri":"/index.php","request":"GET /a HTTP/1.1""#,
        r#""method":"GET","path":"/index.php","request":"/a""#,
        r#""request_method":"GET","request_uri":"/a","uri":"/index.php""#,
        r#""request":{"method":"GET","uri":"/a"}"#,
    ] {
        let report = replay(ONE, line(fields), " --json").json();
        assert_eq!([&report["refused"], &report["notes"]], [&json!(1), &json!([])], "{fields}");
    }
    let ran = replay(ONE, line(r#""method":"GET","uri":"/a""#), "");
    ran.says("refuses 1 ").says("a path that may have been rewritten");
}
