use super::*;
use crate::model::quota::Quota;

fn at(text: &str) -> Timestamp {
    format!("{text}:00Z").parse().unwrap()
}

/// Each case is a time, and the start and end of its period, in UTC.
#[track_caller]
fn check(calendar: Calendar, cases: &[[&str; 3]]) {
    let calendar = Quota::calendar(u64::MAX, calendar).limits()[0].calendar().unwrap();
    for case in cases {
        let [time, start, end] = case.map(|text| at(text).as_microsecond() as u64);
        for time in [start, time, end - 1] {
            assert_eq!(calendar.window(time), Window { start, end }, "{case:?}");
        }
    }
}

#[test]
fn periods_begin_at_midnight_on_monday_and_on_the_first() {
    check(Calendar::day(), &[["2027-01-06T09:36", "2027-01-06T00:00", "2027-01-07T00:00"]]);
    check(Calendar::week(), &[["2027-01-03T09:36", "2026-12-28T00:00", "2027-01-04T00:00"]]);
    check(Calendar::month(), &[["2028-02-29T09:36", "2028-02-01T00:00", "2028-03-01T00:00"]]);
    check(Calendar::year(), &[["2028-12-31T09:36", "2028-01-01T00:00", "2029-01-01T00:00"]]);
}

#[test]
fn an_anniversary_falls_on_the_last_day_of_a_shorter_month() {
    let from = |calendar: Calendar, text| calendar.starting(at(text).try_into().unwrap()).unwrap();
    let months = [
        ["2027-02-10T00:00", "2027-01-31T14:30", "2027-02-28T14:30"],
        ["2027-03-30T00:00", "2027-02-28T14:30", "2027-03-31T14:30"],
        ["2028-03-01T00:00", "2028-02-29T14:30", "2028-03-31T14:30"],
    ];
    check(from(Calendar::month(), "2026-10-31T14:30"), &months);
    let years = [["2027-06-01T00:00", "2027-02-28T08:00", "2028-02-29T08:00"]];
    check(from(Calendar::year(), "2024-02-29T08:00"), &years);
    let weeks = [["2027-01-05T00:00", "2027-01-02T08:00", "2027-01-09T08:00"]];
    check(from(Calendar::week(), "2026-10-31T08:00"), &weeks);
}

#[cfg(feature = "time-zones")]
#[test]
fn a_day_follows_its_zone_through_daylight_saving() {
    let day_in = |zone| Calendar::day().in_zone(zone).unwrap();
    let short_and_long = [
        ["2024-03-10T12:00", "2024-03-10T05:00", "2024-03-11T04:00"],
        ["2024-11-03T12:00", "2024-11-03T04:00", "2024-11-04T05:00"],
    ];
    check(day_in("America/New_York"), &short_and_long);
    // Havana skips midnight in March, and has two in November.
    check(day_in("america/havana"), &short_and_long);
    let tokyo = Calendar::month().in_zone("Asia/Tokyo").unwrap();
    check(tokyo, &[["2027-01-31T16:00", "2027-01-31T15:00", "2027-02-28T15:00"]]);
    assert!(Calendar::day().in_zone("Asia/Tokio").unwrap_err().to_string().contains("Tokio"));
}

#[test]
fn a_count_keeps_47_bits_and_merges_into_the_stricter() {
    let month = |count| Quota::calendar(count, Calendar::month());
    let both = month(9 << 32).and(Quota::per_day(7)).and(month(5_000_000_000));
    assert_eq!(format!("{both:?}"), "Quota[5000000000/calendar month, 7/day]");
    let most = month(u64::MAX).limits()[0];
    assert_eq!((most.count(), most.count_u64()), (u32::MAX, MAX_CALENDAR_COUNT));
}
