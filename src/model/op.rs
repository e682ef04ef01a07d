use std::time::Duration;

/// A prefetched batch is spent within this many microseconds.
pub(crate) const MAX_BATCH_LIFETIME: u64 = 1_000_000;
/// And within the shortest period divided by this: one slot of the default window.
pub(crate) const MIN_BATCHES_PER_PERIOD: u64 = 128;

/// What a [`Backend`](crate::Backend) is asked to do with one key, atomically.
///
/// A `ban` of zero means none. A running ban rejects whatever the operation's own `ban` is, and
/// is never extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Charge `cost` to every limit if all have room, and to none otherwise.
    Acquire {
        /// The amount to charge.
        cost: u32,
        /// The longest delay the caller accepts from an algorithm that delays.
        max_delay: Duration,
        /// How long to ban the key if it has no room.
        ban: Duration,
    },
    /// Say whether a cost of 1 would be admitted, and change nothing.
    Peek,
    /// Answer as `Acquire` with no ban would reject, or else like `Peek`, and change nothing. It
    /// gives the headers and the wait of a limit when another one has rejected the request.
    ///
    /// A leaky bucket compares the delay with its own `max_delay`.
    Quote {
        /// The amount that would be charged.
        cost: u32,
    },
    /// Change an earlier charge, even past the limit. What it adds counts from now, and what does
    /// not fit is carried into later periods. Answers like `Peek`.
    ///
    /// The answer to an increase may have a stamp, which a refund of that increase then brings.
    ///
    /// A refund (`actual < charged`) of a charge made before a [`Reset`](Self::Reset) has no
    /// effect.
    Settle {
        /// The stamp of the admitting decision.
        stamp: u64,
        /// The current amount of the charge.
        charged: u32,
        /// The new amount: zero for a full refund.
        actual: u32,
        /// How long to ban the key if this leaves it no room.
        ban: Duration,
    },
    /// Clear the key's usage and its ban. Answers like `Peek`.
    Reset,
    /// Ban the key, unless it is already banned for longer. Answers like `Peek`.
    Block {
        /// How long, from now.
        duration: Duration,
    },
}

/// The context that [`Backend::apply_with`](crate::Backend::apply_with) receives with an [`Op`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpContext {
    /// How the operation changes a reservation, if it belongs to one.
    pub reservation: Option<Reservation>,
    /// Whether the limits are a guess, because the client's plan could not be looked up. Guessed
    /// limits create no debt, and do not fix the end of a calendar period.
    pub is_guess: bool,
    pub(crate) batch: Option<BatchOp>,
}

/// A change to a batch of prefetched quota. Only the Redis backend sends these, to its own store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "redis"), expect(dead_code))]
pub(crate) enum BatchOp {
    /// With [`Op::Acquire`], takes a batch that will be spent within `lifetime` microseconds.
    Reserve { lifetime: u32 },
    /// With [`Op::Settle`], commits `actual` of the batch of `charged` that was granted at
    /// `granted_at`, by the store's clock. It was last used `last_use_offset` microseconds later.
    Commit { granted_at: u64, last_use_offset: u32 },
}

impl OpContext {
    pub(crate) const NONE: Self = Self { reservation: None, is_guess: false, batch: None };
}

/// A change to a *reservation*: a charge, or a part of one, that may still be refunded.
///
/// A reserved amount counts against the limits like any other, but never starts a ban. A rejection
/// that is due only to open reservations has a wait of at most one second.
///
/// If the key has no open reservation `id`, an [`Op::Settle`] refunds nothing and starts no ban, so
/// repeating it changes nothing. An increase is always charged. An `id` is below 2^47.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reservation {
    /// With [`Op::Acquire`], reserves the admitted charge. With [`Op::Settle`], renews the
    /// reservation and changes its amount.
    Open {
        /// Identifies the reservation within its key.
        id: u64,
        /// How much of the charge is reserved. The rest is committed.
        amount: u32,
    },
    /// With [`Op::Settle`], commits its `actual` and releases the rest.
    Close {
        /// Identifies the reservation within its key.
        id: u64,
        /// The cost for which the operation is answered, and its `ban` decided, in place of 1.
        next_cost: u32,
    },
    /// With [`Op::Settle`], ends a reservation whose outcome will never be known. Its `actual`
    /// keeps counting and causes true waits, but never starts a ban.
    Abandon {
        /// Identifies the reservation within its key.
        id: u64,
    },
}

impl Reservation {
    /// Identifies the reservation within its key.
    pub fn id(&self) -> u64 {
        let (Self::Open { id, .. } | Self::Close { id, .. } | Self::Abandon { id }) = *self;
        id
    }
}
