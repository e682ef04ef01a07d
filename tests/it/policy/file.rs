use tower_weir::{Policy, PolicyLayer};

fn words(yaml: &str) -> String {
    yaml.parse::<Policy>().unwrap_or_else(|error| panic!("{yaml}: {error}")).to_string()
}

fn error(yaml: &str) -> String {
    yaml.parse::<Policy>().unwrap_err().to_string()
}

#[test]
fn a_file_as_people_type_it_means_the_same() {
    let clean = "rules:\n  - name: a\n    methods: [POST]\n    limits: [1000/min]\n";
    let mut variants = vec![
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!("---\n# a comment\n{clean}\n\n"),
        clean.replace("[POST]", "post"),
        format!("{clean}    store: MEMORY\n    headers: None\n"),
        clean.replace("[1000/min]", "1,000/min"),
    ];
    let limits =
        ["1000/minute", "1000 / 1m", "1_000/60s", "1000 per minute", "1000r/m", "1000/Min"];
    variants.extend(limits.map(|limit| clean.replace("1000/min", limit)));
    for variant in variants {
        assert_eq!(words(&variant), words(clean), "{variant:?}");
    }
    let json = r#"{"rules": [{"name": "a", "methods": ["POST"], "limits": ["1000/min"]}]}"#;
    assert_eq!(serde_json::from_str::<Policy>(json).unwrap().to_string(), words(clean));
    assert_eq!(words(json), words(clean));
}

#[test]
fn an_error_gives_the_line_the_column_and_the_fix() {
    let cases = [
        ("limts: [1/s]", 5, "limits"),
        ("limits: [1/s, 100]", 19, "COUNT/PERIOD"),
        ("limits: [1/0s]", 14, "from 1 ms"),
        ("limits: [1/1M]", 14, "period is unclear"),
        ("limits: [1.5/s]", 14, "whole number"),
        ("limits: [1/s, 2/s]", 13, "keep one"),
        ("limits: [1,000/s]", 14, "COUNT/PERIOD"),
        ("limits: []", 13, "one to six"),
        ("limits: [1/s burst 5]", 13, "token or leaky bucket"),
        ("algorithm: gcra", 16, "token-bucket"),
        ("burst: 5", 12, "add limits"),
        ("paths: [login]", 13, "start it with /"),
        ("paths: [/a/:id]", 13, "{name}"),
        ("paths: [/a/*]", 13, "{*rest}"),
        ("methods: [POTS]", 15, "POST"),
        ("hosts: ['http://a']", 13, "no scheme"),
        ("key: ip or", 10, "incomplete"),
        ("key: header", 10, "header:NAME"),
        ("store: redis", 12, "no Redis"),
        ("status: 42", 13, "200 to 599"),
        ("concurrency: { queue: 1 }", 18, "add max"),
        ("concurrency: { max: -1 }", 25, "whole number"),
        ("dry_run: maybe", 14, "true or false"),
        ("name: b", 5, "duplicate"),
    ];
    for (line, column, fix) in cases {
        let error = error(&format!("rules:\n  - name: a\n    {line}\n    breaker: {{}}\n"));
        assert!(
            error.starts_with(&format!("line 3, column {column}: ")) && error.contains(fix),
            "{line}: {error}"
        );
    }
    let whole_files = [
        ("", "line 1, column 1: the policy is empty"),
        ("# nothing\n", "the policy is empty"),
        ("rules:\n  - name: a\n", "line 2, column 11: rule \"a\" limits nothing"),
        (
            "rules:\n- {name: a, limits: 1/s}\n- {name: a, limits: 2/s}",
            "line 3, column 10: two rules",
        ),
        ("rules: [{name: a, breaker: {failure_rate: 50}}]", "0.5 for half"),
        ("rules: [{name: a, limits: 1/s, ban: 60}]", "a number and a unit"),
        ("rules:\n\t- name: a", "line 2"),
        (
            "client_ip: {trusted_proxies: [10/8]}\nrules: [{name: a, limits: 1/s}]",
            "\"10/8\" is not",
        ),
    ];
    for (yaml, expected) in whole_files {
        assert!(error(yaml).contains(expected), "{yaml}: {}", error(yaml));
    }
}

/// A field with its value forgotten must not quietly mean "everything" or "nothing".
#[test]
fn a_field_left_empty_is_an_error() {
    for field in
        ["paths", "methods", "hosts", "key", "limits", "ban", "concurrency", "count_statuses"]
    {
        let error = error(&format!("rules:\n  - name: a\n    {field}:\n    breaker: {{}}\n"));
        assert!(error.starts_with("line "), "{field}: {error}");
    }
}

#[test]
fn what_the_application_must_provide_is_named() {
    let cases = [
        ("rules: [{name: a, key: user, limits: 1/s}]", ".key(\"user\""),
        ("rules: [{name: a, limits: 1/s, plans: {pro: 2/s}}]", ".plan(..)"),
        #[cfg(feature = "redis")]
        (
            "store: {redis_env: WEIR_UNSET}\nrules: [{name: a, limits: 1/s}]",
            "\"WEIR_UNSET\" is not set",
        ),
    ];
    for (yaml, fix) in cases {
        let error = PolicyLayer::builder().build(yaml.parse().unwrap()).unwrap_err().to_string();
        assert!(error.starts_with("line 1, column ") && error.contains(fix), "{error}");
    }
}

#[test]
fn a_password_appears_in_no_error_or_description() {
    let (url, rules) = ("redis://u:MARKER@host", "rules: [{name: a, limits: 1/s}]");
    let policy: Policy = format!("store: {{redis: '{url}'}}\n{rules}").parse().unwrap();
    let mut shown = format!("{policy} {policy:?}");
    for store in [
        "@",
        "{redis: [@]}",
        "{redis_env: @}",
        "{url: @}",
        "\n  redis @",
        "{redis: @, x: 1}",
        "{redis:@}",
        "{on_failure: @}",
    ] {
        shown += &error(&format!("store: {}\n{rules}", store.replace('@', url)));
    }
    assert!(!shown.contains("MARKER"), "{shown}");
}

#[test]
fn size_nesting_and_aliases_are_limited() {
    assert!(error(&" ".repeat(1_100_000)).contains("1 MiB"));
    assert!(error(&format!("rules: {}", "[".repeat(100_000))).starts_with("line 1"));
    let paths = vec!["/a"; 2_000].join(",");
    let copies: String =
        (0..2_000).map(|n| format!("- {{name: r{n}, limits: 1/s, paths: *p}}\n")).collect();
    let bomb = error(&format!("rules:\n- {{name: a, limits: 1/s, paths: &p [{paths}]}}\n{copies}"));
    assert!(bomb.contains("alias"), "{bomb}");
    let many: String =
        (0..10_000).map(|n| format!("- {{name: r{n}, limits: [1/s], paths: [/{n}]}}\n")).collect();
    assert!(words(&format!("rules:\n{many}")).contains("r9999"));
}

#[test]
fn the_description_gives_each_worst_case() {
    let cases = [
        ("sliding-window", 100),
        ("fixed-window", 200),
        ("token-bucket", 199),
        ("leaky-bucket", 100),
    ];
    for (algorithm, most) in cases {
        let words =
            words(&format!("rules: [{{name: a, limits: 100/min, algorithm: {algorithm}}}]"));
        assert!(words.contains(&format!("at most {most} in any 1m")), "{words}");
    }
}

#[test]
fn every_policy_in_the_manual_is_valid() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let text: String = pages
        .chain([root.join("README.md")])
        .map(|page| std::fs::read_to_string(page).unwrap())
        .collect();
    let blocks = text.split("```yaml").skip(1).filter_map(|rest| rest.split("```").next());
    // These start a gateway's own configuration.
    let is_foreign =
        |block: &str| ["\n# For ", "\n_format_version"].iter().any(|it| block.starts_with(it));
    let policies = Vec::from_iter(blocks.filter(|block| !is_foreign(block)));
    assert!(!policies.is_empty() && policies.into_iter().all(|policy| !words(policy).is_empty()));
}
