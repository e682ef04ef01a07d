//! Writes a script's arguments, in the layout that common.lua describes.

use bytes::BufMut;

use crate::{
    algorithm::{AlgorithmConfig, Query, stamp},
    model::{BatchOp, Limit, Op, OpContext, Reservation, Window},
    util::clock::micros,
};

const ACQUIRE: u8 = 0;
/// A peek or a quote, which differ only in their cost.
const READ: u8 = 1;
const SETTLE: u8 = 2;
const RESET: u8 = 3;
const BLOCK: u8 = 4;
const HAS_PAYLOAD: u8 = 8;

/// `times` equal operations on one key, in a row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Step<'a> {
    pub(crate) config: AlgorithmConfig,
    pub(crate) limits: &'a [Limit],
    pub(crate) op: Op,
    pub(crate) context: OpContext,
    pub(crate) times: u8,
}

/// The arguments of one call: the steps, key by key, and then each distinct set of terms.
pub(crate) struct Arguments<'a> {
    pub(crate) packed: Vec<Vec<u8>>,
    /// The cost, the ban, the algorithm and the limits.
    terms: Vec<(u32, u64, AlgorithmConfig, &'a [Limit])>,
    /// This instance's time of day, which says what periods of a calendar to offer.
    wall: u64,
}

fn put(bytes: &mut Vec<u8>, numbers: &[u64]) {
    for &number in numbers {
        bytes.put_f64_le(number as f64);
    }
}

impl<'a> Arguments<'a> {
    pub(crate) fn new(steps: usize, wall: u64) -> Self {
        Self { packed: vec![Vec::with_capacity(4 * steps)], terms: Vec::new(), wall }
    }

    /// Adds one of at most 255 steps. `more` says that the next is for the same key.
    pub(crate) fn push(&mut self, step: &Step<'a>, more: bool) {
        let (op, ban) = match step.op {
            Op::Acquire { ban, .. } => (ACQUIRE, micros(ban)),
            Op::Peek | Op::Quote { .. } => (READ, 0),
            Op::Settle { ban, .. } => (SETTLE, micros(ban)),
            Op::Reset => (RESET, 0),
            Op::Block { duration } => (BLOCK, micros(duration)),
        };
        let Query { config, cost, .. } = Query::new(step.config, &step.op, &step.context, 0);
        let terms = (cost, ban, config, step.limits);
        let index = self.terms.iter().position(|known| *known == terms).unwrap_or_else(|| {
            let mut packed = Vec::with_capacity(32 + 24 * step.limits.len());
            put(&mut packed, &[cost.into(), ban, config.max_delay, config.slots.into()]);
            for limit in step.limits {
                put(&mut packed, &[limit.slot(), limit.count_u64(), limit.burst.into()]);
                if let Some(calendar) = limit.calendar() {
                    let Window { start, end } = calendar.window(self.wall);
                    let (before, after) =
                        (calendar.window(start.saturating_sub(1)), calendar.window(end));
                    put(&mut packed, &[before.start, start, end, after.end]);
                }
            }
            self.packed.push(packed);
            self.terms.push(terms);
            self.terms.len() - 1
        });
        let steps = &mut self.packed[0];
        let has_payload = op == SETTLE || step.context != OpContext::default();
        let op = if has_payload { op + HAS_PAYLOAD } else { op };
        steps.put_slice(&[op, index as u8 + 1, step.times, more.into()]);
        if has_payload {
            put(steps, &payload(step));
        }
    }
}

/// What `read_payload` in steps.lua reads.
fn payload(step: &Step<'_>) -> [u64; 9] {
    let ((time, generation), charged, actual) = match step.op {
        Op::Settle { stamp, charged, actual, .. } => (stamp::unpack(stamp), charged, actual),
        _ => ((0, 0), 0, 0),
    };
    let (action, id, amount) = match step.context.reservation {
        None => match step.context.batch {
            None => (0, 0, 0),
            Some(BatchOp::Reserve { lifetime }) => (4, 0, lifetime),
            Some(BatchOp::Commit { granted_at, last_use_offset }) => {
                (5, granted_at, last_use_offset)
            }
        },
        Some(Reservation::Open { id, amount }) => (1, id, amount),
        Some(Reservation::Close { id, .. }) => (2, id, 0),
        Some(Reservation::Abandon { id }) => (3, id, 0),
    };
    [
        time,
        generation.into(),
        charged.into(),
        actual.into(),
        action,
        id,
        amount.into(),
        step.config.reservation_lifetime.into(),
        step.context.is_guess.into(),
    ]
}
