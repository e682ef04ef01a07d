use proptest::prelude::*;

use super::{Outcome::*, *};
use crate::algorithm::tests::seeded;

const SETTINGS: Settings = Settings {
    failure_rate: 0.5,
    slow_rate: 0.75,
    window: 10 * SECOND,
    min_calls: 4,
    consecutive: 3,
    open_for: SECOND,
    max_open_for: 8 * SECOND,
    probes: 2,
    probe_timeout: 5 * SECOND,
};

/// Runs calls given as a letter and a second: `s` succeeds, `f` fails, `w` is slow, `i` is ignored.
fn after(calls: &str) -> State {
    let mut machine = Machine::new(SETTINGS, 0);
    for call in calls.split(' ') {
        let (letter, now) = (&call[..1], call[1..].parse::<u64>().unwrap() * SECOND);
        let outcome = [("f", Failure), ("i", Ignore)].into_iter().find(|it| it.0 == letter);
        let number = machine.admit(now).unwrap();
        machine.record(number, outcome.map_or(Success, |it| it.1), letter == "w", now);
    }
    machine.state()
}

#[test]
fn what_trips_it_and_what_closes_it() {
    let cases = [
        ("f0 s0 f0", State::Closed),
        ("f0 s0 f0 s0", State::Open),
        ("f0 s0 s0 s0 s0 f0", State::Closed),
        ("f0 s0 f0 i0", State::Closed),
        ("f0 s3 f6 s9", State::Open),
        ("f0 s3 f6 s10", State::Closed),
        ("f0 s3 s4 s6 f10", State::Closed),
        ("s0 s0 s0 s0 s0 f10 s12 f15 s19", State::Open),
        ("f0 f20 i30 f40", State::Open),
        ("f0 f20 s30 f40", State::Closed),
        ("w0 w0 s0 w0", State::Open),
        ("w0 w0 s0 s0", State::Closed),
        ("w0 w0 s5 s5 w10 w10", State::Closed),
        ("f0 f0 f0 s1", State::HalfOpen),
        ("f0 f0 f0 s1 i1", State::HalfOpen),
        ("f0 f0 f0 s1 i1 s1", State::Closed),
        ("f0 f0 f0 s1 f1", State::Open),
        ("f0 f0 f0 w1", State::Open),
        ("f0 f0 f0 s1 s1 f1 f1", State::Closed),
    ];
    for (calls, expected) in cases {
        assert_eq!(after(calls), expected, "{calls}");
    }
}

#[test]
fn the_open_time_doubles_with_jitter_up_to_the_cap_and_starts_over() {
    let spans = |seed| {
        let (mut machine, mut now) =
            (Machine::new(Settings { consecutive: 1, ..SETTINGS }, seed), 0);
        [0, 1, 2, 3, 4, 5].map(|round| {
            let outcomes: &[_] = if round == 5 { &[Success, Success, Failure] } else { &[Failure] };
            for &outcome in outcomes {
                let number = machine.admit(now).unwrap();
                machine.record(number, outcome, false, now);
            }
            let span = machine.admit(now).unwrap_err();
            assert_eq!(machine.admit(now + span - 1), Err(1));
            now += span;
            span
        })
    };
    let fleet: Vec<_> = (0..200).map(spans).collect();
    for (round, seconds) in [1, 2, 4, 8, 8, 1].into_iter().enumerate() {
        let mut percents: Vec<_> =
            fleet.iter().map(|it| it[round] * 100 / (seconds * SECOND)).collect();
        percents.sort_unstable();
        assert_eq!([percents[0], percents[199]], if seconds == 1 { [100, 100] } else { [80, 99] });
    }
}

#[test]
fn a_streaming_probe_keeps_its_slot_and_a_silent_one_loses_it() {
    let mut machine = Machine::new(Settings { consecutive: 1, ..SETTINGS }, 0);
    machine.record(machine.number_if_closed().unwrap(), Failure, false, 0);
    let [streaming, silent] = [(); 2].map(|()| machine.admit(SECOND).unwrap());
    machine.answered(streaming);
    assert!(machine.admit(6 * SECOND - 1).is_err());
    let next = machine.admit(6 * SECOND).unwrap();
    machine.record(silent, Ignore, false, 6 * SECOND);
    assert!(machine.admit(6 * SECOND).is_err());
    machine.record(next, Success, false, 6 * SECOND);
    assert_eq!(machine.state(), State::Closed);
}

#[test]
fn a_forced_state_holds_until_it_is_lifted() {
    let mut machine = Machine::new(SETTINGS, 0);
    for forced in [Some(State::Open), Some(State::Closed), None] {
        machine.force(forced);
        assert_eq!(machine.forced(), forced);
        assert_eq!(machine.admit(1_000 * SECOND).is_err(), forced == Some(State::Open));
    }
}

proptest! {
    #![proptest_config(seeded(1_000))]

    #[test]
    fn a_lone_client_sees_a_plain_machine(
        client in 0..2_u64,
        steps in prop::collection::vec((0..12_u8, 0..1_000_usize), 0..200),
    ) {
        // Without doubling there is no jitter, which the two would pick differently.
        let settings = Settings { max_open_for: SECOND, ..SETTINGS };
        let (mut plain, mut machine) = (Machine::new(settings, 1), IsolatingMachine::new(settings, 1));
        let (mut calls, mut now) = (Vec::new(), 0);
        for (action, pick) in steps {
            match action {
                0..4 => {
                    let (number, call) = (plain.admit(now), machine.admit(ClientId::new(client), now));
                    prop_assert_eq!(number.err(), call.err());
                    calls.extend(number.ok().zip(call.ok()));
                }
                4..9 if !calls.is_empty() => {
                    let (number, call) = calls.remove(pick % calls.len());
                    let outcome = [Success, Success, Failure, Failure, Ignore][usize::from(action - 4)];
                    plain.record(number, outcome, pick % 7 == 0, now);
                    machine.record(call, outcome, pick % 7 == 0, now);
                }
                9 if !calls.is_empty() => {
                    let (number, call) = calls[pick % calls.len()];
                    plain.answered(number);
                    machine.answered(call);
                }
                _ => now += pick as u64 * 5_000,
            }
            prop_assert_eq!(plain.state(), machine.state());
        }
    }

    #[test]
    fn whatever_one_client_does_the_others_are_admitted(
        stray_at in 0..400_usize,
        steps in prop::collection::vec((0..12_u8, 0..1_000_usize), 0..400),
    ) {
        let settings = Settings { min_calls: 20, consecutive: 20, ..SETTINGS };
        let (mut machine, mut now) = (IsolatingMachine::new(settings, 1), 0);
        let mut calls = Vec::new();
        for (at, (action, pick)) in steps.into_iter().enumerate() {
            if action < 2 || at == stray_at {
                let call = machine.admit(ClientId::new(2 + pick as u64 % 3), now);
                prop_assert!(call.is_ok());
                machine.record(call.unwrap(), if at == stray_at { Failure } else { Success }, false, now);
            }
            match action {
                2..7 => calls.extend(machine.admit(ClientId::new(1), now)),
                7..11 if !calls.is_empty() => {
                    let outcome = if pick % 5 == 0 { Success } else { Failure };
                    machine.record(calls.remove(pick % calls.len()), outcome, false, now);
                }
                _ => now += pick as u64 * 500,
            }
        }
    }

    #[test]
    fn probes_are_capped_stale_results_ignored_and_it_never_sticks(
        steps in prop::collection::vec((0..10_u8, 0..1_000_usize), 0..150),
    ) {
        let (mut machine, mut now) = (Machine::new(SETTINGS, 1), 0);
        // Each call's number, its start, and how many changes of state came before it.
        let (mut calls, mut era) = (Vec::<(CallNumber, u64, u32)>::new(), 0);
        for (action, pick) in steps {
            let before = machine.state();
            match action {
                0..4 => {
                    let admitted = machine.admit(now);
                    era += u32::from(machine.state() != before);
                    calls.extend(admitted.map(|number| (number, now, era)));
                    prop_assert!(admitted.is_err() || machine.state() != State::Open);
                    let running = |it: &&(_, u64, u32)| it.2 == era && now - it.1 < SETTINGS.probe_timeout;
                    let probes = calls.iter().filter(running).count() as u32;
                    prop_assert!(machine.state() != State::HalfOpen || probes <= SETTINGS.probes);
                }
                4..8 if !calls.is_empty() => {
                    let (number, _, born) = calls.remove(pick % calls.len());
                    let outcome = [Success, Failure, Failure, Ignore][usize::from(action - 4)];
                    machine.record(number, outcome, false, now);
                    prop_assert!(born == era || machine.state() == before);
                    era += u32::from(machine.state() != before);
                }
                _ => now += pick as u64 * 3_000,
            }
        }
        now += SETTINGS.max_open_for;
        for _ in 0..SETTINGS.probes {
            // A success can bring the window to its minimum, and so trip it.
            now += SETTINGS.window;
            let number = machine.admit(now).unwrap();
            machine.record(number, Success, false, now);
        }
        prop_assert_eq!(machine.state(), State::Closed);
    }
}
