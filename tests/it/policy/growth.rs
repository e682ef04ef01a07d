//! Memory grows with the size of the file, and no faster.

use super::*;

/// Far above what any of these files needs, and far below the product of its lists.
const MOST_BYTES: u64 = 64 << 20;

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(",")
}

/// The layer, if the file is accepted.
#[track_caller]
fn build_within_bounds(name: &str, yaml: &str) -> Option<PolicyLayer> {
    assert!(yaml.len() < 100 << 10, "{name} has {} bytes", yaml.len());
    let mut built = None;
    let used = allocation_counter::measure(|| {
        built = yaml.parse().and_then(|policy| PolicyLayer::builder().build(policy)).ok();
    });
    assert!(used.bytes_max < MOST_BYTES, "{name} took {} MiB", used.bytes_max >> 20);
    built
}

#[tokio::test]
async fn a_rule_with_many_hosts_and_many_paths_is_small() {
    let (hosts, paths) = (list(2_000, |n| format!("h{n}.test")), list(2_000, |n| format!("/p{n}")));
    let yaml = format!("rules: [{{name: a, limits: 0/s, hosts: [{hosts}], paths: [{paths}]}}]");
    let app = app(&build_within_bounds("the rule", &yaml).unwrap());
    let requests = [("h1999.test", "/p0"), ("h0.test", "/other"), ("other.test", "/p0")];
    let requests = requests.map(|(host, path)| get(path).header("host", host));
    assert_eq!(statuses(&app, requests).await, [429, 200, 200]);
}

#[test]
fn aliases_are_small_or_refused_before_they_grow() {
    let rules = |anchored: String, aliased: &str, copies| {
        let copies = list(copies, |n| format!("{{name: r{n}, limits: 1/s, {aliased}}}"));
        format!("rules: [{{name: a, limits: 1/s, {anchored}}},{copies}]")
    };
    let (hosts, paths) = (list(200, |n| format!("h{n}.test")), list(200, |n| format!("/p{n}")));
    let deep = list(90, |n| format!("/{n}{}", "/a".repeat(60)));
    let repeated = |scalar: String| {
        rules(format!("paths: [&p {scalar},{}]", list(9_000, |_| "*p".into())), "paths: /a", 1)
    };
    let whole_rule = |fields: String| {
        format!("rules: [&r {{name: a, limits: 1/s, {fields}}},{}]", list(14_000, |_| "*r".into()))
    };
    let cases = [
        (
            "hosts and paths",
            rules(format!("hosts: &h [{hosts}], paths: &p [{paths}]"), "hosts: *h, paths: *p", 200),
        ),
        ("deep paths", rules(format!("paths: &p [{deep}]"), "paths: *p", 1_000)),
        ("deep exceptions", rules(format!("except: &p [{deep}]"), "except: *p", 1_000)),
        ("one deep path", repeated("/a".repeat(60))),
        ("one long path", repeated(format!("/{}", "a".repeat(25_000)))),
        (
            "a long message",
            rules(format!("message: &m {}", "a".repeat(25_000)), "message: *m", 900),
        ),
        ("a whole rule", whole_rule(format!("paths: [{deep}]"))),
        ("a whole short rule", whole_rule("paths: /a".into())),
    ];
    for (name, yaml) in cases {
        build_within_bounds(name, &yaml);
    }
}

#[tokio::test]
async fn header_cost_is_linear_in_the_number_of_matching_rules() {
    let styles: [fn(usize) -> String; 3] = [
        |index| format!("name: r{index}, headers: ietf"),
        // Non-ASCII characters become `_`, so every item has the same name before numbering.
        |index| format!("name: r{}, headers: ietf", char::from_u32(0x4e00 + index as u32).unwrap()),
        |index| format!("name: r{index}, header_suffix: s{index}"),
    ];
    for style in styles {
        let mut durations = Vec::new();
        for rule_count in [100, 1_000] {
            let rules = list(rule_count, |index| format!("{{{}, limits: 999/min}}", style(index)));
            let policy = format!("rules: [{rules}]").parse().unwrap();
            let app = app(&PolicyLayer::builder().build(policy).unwrap());
            // Samples of equal length are equally likely to be preempted on a busy machine.
            let request_count = (1_000 / rule_count) as u32;
            let mut fastest = std::time::Duration::MAX;
            for _ in 0..20 {
                let start = tokio::time::Instant::now();
                for _ in 0..request_count {
                    assert_eq!(status(&app, get("/")).await, 200);
                }
                fastest = fastest.min(start.elapsed() / request_count);
            }
            durations.push(fastest);
        }
        println!("{}: {durations:?}", style(0));
        // Linear growth gives a ratio of 10, and quadratic growth 100.
        assert!(durations[1] < 50 * durations[0], "{}: {durations:?}", style(0));
    }
}
