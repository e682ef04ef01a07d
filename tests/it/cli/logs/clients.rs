use super::*;

#[test]
fn traefiks_client_is_the_right_of_its_chain() {
    let ran = replay(EACH, include_str!("samples/traefik-chain.log"), "");
    ran.says("192.0.2.1: 2 of 3 refused").says("Format: traefik-json.");
}

/// Each way in which a log gives a forwarding chain for its client.
fn with_chain(chain: &str) -> [String; 5] {
    let first = chain.split(',').next().unwrap();
    [
        format!("{chain} - - {REST}"),
        format!(r#"{chain} - - {REST} "-" "-" 7 "web@docker" "http://10.0.0.1" 3ms"#),
        format!(r#"[2026-03-01T00:00:00Z] "GET /a HTTP/2" 200 - 0 5 3 2 "{chain}" "-" "-" "-" "-""#),
        json!({"msec": 1, "remote_addr": chain, "request": "GET /a"}).to_string(),
        json!({"ts": 1, "request": {"remote_ip": "198.51.100.1", "client_ip": first, "method": "GET",
            "uri": "/a", "headers": {"X-Forwarded-For": [chain]}}})
        .to_string(),
    ]
}

#[test]
fn an_entry_that_the_client_wrote_is_never_the_client() {
    let hops = "client_ip: {hops: 1}\nrules: [{name: a, limits: 1/min}]";
    for line in with_chain("203.0.113.1, 192.0.2.1") {
        for policy in [EACH, BEHIND, hops] {
            assert_eq!(client(&replay(policy, twice(&line), " --json")), "192.0.2.1", "{line}");
        }
    }
}

#[test]
fn a_chain_is_followed_through_trusted_proxies_and_noted_otherwise() {
    for line in with_chain("203.0.113.1,192.0.2.1, 198.51.100.7") {
        let ran = replay(BEHIND, twice(&line), "");
        assert!(!ran.says("192.0.2.1: 1 of 2 refused").out.contains("not believed"), "{line}");
        replay(EACH, twice(&line), "").says("198.51.100.7: 1 of 2").says("name them in --behind");
    }
}

#[test]
fn text_that_imitates_a_logs_fields_does_not_choose_the_client() {
    let honest = format!("192.0.2.1 - - {REST}\n");
    for line in [
        format!("203.0.113.1 - - , 192.0.2.1 - - {REST}"),
        format!("203.0.113.1 203.0.113.2 - -, 192.0.2.1 - - {REST}"),
        format!("x | 203.0.113.1 - x, 192.0.2.1 - - {REST}"),
        format!("192.0.2.1 - x 203.0.113.1 - - {REST}"),
        format!("192.0.2.1 - x: 203.0.113.1 - - {REST}"),
        r#"[2026-03-01T00:00:00Z] "GET /a HTTP/2" 200 - 0 5 3 2 "203.0.113.1" "x,192.0.2.1" "-" "-" "-" "-""#.into(),
    ] {
        let ran = replay(EACH, honest.clone() + &line, " --json");
        assert_eq!(counts(&ran), [1, 0, 1], "{line}");
    }
}

#[test]
fn a_log_with_no_client_is_refused_with_the_fix() {
    replay(EACH, &with_chain("-")[2], "").fails("it names no client). Have the server log");
    replay(EACH, &with_chain("192.0.2.1")[2], "").says("right only if your proxy appends it");
}
