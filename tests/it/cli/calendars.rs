use super::*;

#[test]
fn check_gives_a_calendar_limits_start_and_zone() {
    let policy = b"rules: [{name: a, limits: 5000000000/calendar month, time_zone: Asia/Tokyo,
        algorithm: leaky-bucket, plans: {free: 7/calendar week}}]";
    let ran = weir("check p", &[("p", policy)]);
    ran.says("at most 5000000000 in each month, from midnight on the 1st in Asia/Tokyo.");
    ran.says("Plan free: 7/calendar week for each ip: at most 7 in each week");
    assert!(!ran.out.contains("spaced evenly"), "{}", ran.out);
}

#[test]
fn replay_counts_by_the_logs_dates_in_the_rules_zone() {
    // In Tokyo, March begins at 15:00 UTC.
    let times = ["01/Feb/2020:00:00:00", "29/Feb/2020:14:59:59", "29/Feb/2020:15:00:00"];
    let log =
        times.map(|it| format!("1.1.1.1 - - [{it} +0000] \"GET / HTTP/1.1\" 200 5\n").repeat(2));
    for (zone, refused) in [("Asia/Tokyo", 1), ("UTC", 3)] {
        let policy = format!("rules: [{{name: a, limits: 3/calendar month, time_zone: {zone}}}]");
        assert_eq!(replay(&policy, log.concat(), " --json").json()["refused"], refused);
        replay(&policy, log.concat(), "").says(&format!("in any calendar month in {zone}: 3."));
    }
}

#[test]
fn kongs_month_and_year_follow_the_calendar() {
    let config = b"plugins: [{name: rate-limiting, config: {day: 1, month: 2, year: 5000000000}}]";
    let ran = weir("import f", &[("f", config)]);
    ran.says("[1/day, 2/calendar month, 5000000000/calendar year]");
    weir("check p", &[("p", ran.out.as_bytes())]).says("on 1 January in UTC");
}

#[test]
fn time_zones_come_from_the_bundled_database_and_not_the_host() {
    let directory = tempfile::tempdir().unwrap();
    // A version 1 TZif file with no transitions and one local time type.
    let counts = [0_u32, 0, 0, 0, 1, 4].map(u32::to_be_bytes).concat();
    let tzif = [&b"TZif"[..], &[0; 16], &counts, &[0; 6], b"UTC\0"].concat();
    std::fs::write(directory.path().join("HostOnly"), tzif).unwrap();
    for (zone, is_known) in [("Asia/Tokyo", true), ("HostOnly", false)] {
        let path = directory.path().join("policy.yaml");
        let policy = format!("rules: [{{ name: a, limits: 1/calendar day, time_zone: {zone} }}]");
        std::fs::write(&path, policy).unwrap();
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_weir"));
        let output =
            command.arg("check").arg(path).env("TZDIR", directory.path()).output().unwrap();
        assert_eq!(output.status.success(), is_known, "{zone}: {output:?}");
    }
}
