use super::*;

const BY_HOST: &str = "rules: [{name: a, limits: 1/min}, {name: b, hosts: a.example, limits: 9/s}]";

#[test]
fn container_logs_are_read_and_their_time_is_not_a_host() {
    for (log, format) in [
        (include_str!("samples/docker-json-file.log"), "common, inside docker json-file."),
        (include_str!("samples/cri-json.log"), "json, inside CRI."),
        (include_str!("samples/docker-timestamps.log"), "combined, inside timestamp."),
    ] {
        let ran = replay(BY_HOST, log, "");
        ran.says(format).says("Matched 3 from 3 clients").says("its hosts, which the log does not");
    }
}

#[test]
fn every_prefix_comes_off_every_kind_of_line() {
    let prefixes = [
        ("2026-03-09T00:00:00.1Z ", json!(["timestamp"])),
        ("2026-03-09 00:00:00 ", json!(["timestamp"])),
        ("2026-03-09T00:00:00.1+01:00 stdout F ", json!(["CRI"])),
        ("Mar  9 00:00:00 web1.example nginx[7]: ", json!(["syslog"])),
        ("Mar  9 00:00:00 10.0.0.9 nginx ", json!(["syslog"])),
        ("Mar 09 00:00:00.123456 web1 local7.info nginx: ", json!(["syslog"])),
        ("Mon 2026-03-09 00:00:00 UTC web1 nginx[7]: ", json!(["syslog"])),
        ("2026-03-09T00:00:00+01:00 web1 nginx: ", json!(["syslog"])),
        ("<190>Mar  9 00:00:00 web1 nginx: ", json!(["syslog"])),
        ("<190>1 2026-03-09T00:00:00Z web1 nginx 7 - - ", json!(["syslog"])),
        ("<190>1 2026-03-09T00:00:00Z web1 nginx - - [a b=\"c d\"][e] ", json!(["syslog"])),
        ("haproxy[7]: ", json!(["syslog"])),
        ("app.web-1  | ", json!(["compose"])),
        ("\x1b[36mweb_1  |\x1b[0m ", json!(["compose"])),
        ("web-1  | 2026-03-09T00:00:00.1Z ", json!(["compose", "timestamp"])),
        ("[pod/web.1/nginx] 2026-03-09T00:00:00.1Z ", json!(["kubectl", "timestamp"])),
    ];
    let lines = [
        (format!("192.0.2.1 - - {REST}"), 0),
        (format!("a.example 192.0.2.1 - - {REST}"), 2),
        (r#"{"msec":1772323200,"remote_addr":"192.0.2.1","request":"GET /a: b"}"#.into(), 0),
    ];
    for (prefix, wrappers) in prefixes {
        for (line, with_host) in &lines {
            let ran = replay(BY_HOST, twice(&format!("{prefix}{line}")), " --json");
            assert_eq!(client(&ran), "192.0.2.1", "{prefix}{line}");
            assert_eq!(ran.json()["formats"][0]["wrappers"], wrappers, "{prefix}{line}");
            assert_eq!(ran.json()["rules"][1]["matched"], *with_host, "{prefix}{line}");
        }
    }
}

#[test]
fn an_unknown_prefix_is_refused_and_not_taken_for_a_host_or_client() {
    for prefix in ["1772323200.1 ", "00:00:00 ", "access.log:", "/var/log/a.log ", "pod nginx "] {
        replay(EACH, format!("{prefix}192.0.2.1 - - {REST}"), "").fails("--log-format");
    }
}

#[test]
fn a_client_that_ends_in_a_colon_is_not_a_syslog_tag() {
    for client in ["unix:", "2001:db8::"] {
        let log = format!("2026-03-09T00:00:00Z {client} - - {REST}\n{client} - - {REST}");
        assert_eq!(replay(EACH, log, " --json").json()["requests"], 2);
    }
}

#[test]
fn a_line_that_the_runtime_cut_into_pieces_is_one_request() {
    let whole = line("192.0.2.1", 0, &format!("/a?{}", "q".repeat(16_350)), 200);
    let (front, back) = whole.split_at(16 << 10);
    let docker = |stream, log| json!({"log": log, "stream": stream}).to_string() + "\n";
    let time = "2026-03-01T00:00:00Z";
    for log in [
        docker("stdout", front) + &docker("stderr", "warning\n") + &docker("stdout", back),
        format!("{time} stdout P {front}\n{time} stderr F warning\n{time} stdout F {back}"),
    ] {
        assert_eq!(counts(&replay(ONE, log.repeat(2), " --json")), [2, 1, 2]);
    }
}

#[test]
fn lines_that_syslog_folded_all_count() {
    let (tag, line) = ("Mar  1 00:00:00 web1 nginx:", format!("192.0.2.1 - - {REST}"));
    let log = format!("{tag} {line}\n{tag} message repeated 99 times: [ {line}]\n");
    assert_eq!(counts(&replay(ONE, log, " --json")), [100, 99, 0]);
}
