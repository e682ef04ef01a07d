use std::collections::VecDeque;

use futures_util::FutureExt;
use proptest::prelude::*;

use super::*;
use crate::algorithm::tests::seeded;

enum Caller {
    Holding(#[expect(dead_code, reason = "held for its drop")] Slot),
    Waiting(Waiter),
}

proptest! {
    #![proptest_config(seeded(1_000))]

    /// The model is one list for each key, whose first `max` callers have the slots.
    #[test]
    fn slots_follow_a_plain_queue_under_random_cancellation(
        max in 1..4_usize,
        depth in 0..4_usize,
        steps in prop::collection::vec((0..2_usize, 0..5_u8, 0..100_usize), 0..120),
    ) {
        let (semaphores, mut lists) = (Semaphores::default(), [VecDeque::new(), VecDeque::new()]);
        for (key, action, pick) in steps {
            let (list, at) = (&mut lists[key], |len: usize| pick % len.max(1));
            match action {
                0..2 => match semaphores.get(&[key as u8]).enter(max as u32, depth as u32) {
                    Arrival::Admitted(slot) => {
                        prop_assert!(list.len() < max);
                        list.push_back(Caller::Holding(slot));
                    }
                    Arrival::Queued(waiter) => {
                        prop_assert!((max..max + depth).contains(&list.len()));
                        list.push_back(Caller::Waiting(waiter));
                    }
                    Arrival::Full => prop_assert_eq!(list.len(), max + depth),
                },
                2 => drop(list.remove(at(list.len()))),
                _ => {
                    let at = at(list.len());
                    if let Some(Caller::Waiting(waiter)) = list.get_mut(at) {
                        let slot = waiter.now_or_never().flatten();
                        prop_assert_eq!(slot.is_some(), at < max);
                        slot.into_iter().for_each(|slot| list[at] = Caller::Holding(slot));
                    }
                }
            }
            prop_assert_eq!(semaphores.len(), lists.iter().filter(|list| !list.is_empty()).count());
        }
    }
}
