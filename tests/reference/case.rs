//! A test case: a configuration, and a sequence of operations. Times are microseconds.

use super::model::{Algorithm, Limit};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Case {
    pub(super) config: Config,
    pub(super) operations: Vec<Operation>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Config {
    /// Builds a `PolicyLayer`, and not a `RateLimitLayer` or several joined by `and`.
    pub(super) is_policy: bool,
    /// The backends answer with `Answer::Later`. Only the Lua adapter can.
    pub(super) answers_later: bool,
    /// A cap over all requests. Only a policy has one.
    pub(super) cap: Option<Cap>,
    pub(super) rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cap {
    pub(super) max: usize,
    pub(super) queue: usize,
    pub(super) max_wait: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rule {
    pub(super) algorithm: Algorithm,
    /// The rule's own limits, and then those of the paid plan, if it has one.
    pub(super) plans: Vec<Vec<Limit>>,
    pub(super) key: KeySource,
    pub(super) cost: CostSource,
    /// Counts only responses with status 401.
    pub(super) has_count_if: bool,
    pub(super) ban: Option<u64>,
    pub(super) is_dry_run: bool,
    /// Sets `OnMissing::Share`.
    pub(super) shares_missing_key: bool,
}

impl Rule {
    pub(super) fn select_limits(&self, plan: Plan) -> &[Limit] {
        &self.plans[if plan == Plan::Paid { self.plans.len() - 1 } else { 0 }]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum KeySource {
    ApiKey,
    /// A bearer token, whose scheme a client may write in either case.
    Authorization,
    /// A header that has one value for all clients.
    Organization,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CostSource {
    One,
    Cost,
    Estimate,
}

/// What a plan lookup does. In a policy, and in a direct call, all but `Paid` mean `Free`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Plan {
    Free,
    Paid,
    LookupFails,
    LookupTimesOut,
    /// The client hangs up during the lookup.
    LookupCancelled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Credential {
    Usual,
    LowercaseScheme,
    Missing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Request {
    pub(super) client: u8,
    pub(super) credential: Credential,
    pub(super) plan: Plan,
    pub(super) cost: u32,
    /// If it is rejected while nothing else is in flight, it is sent again at its `Retry-After`.
    pub(super) retries: bool,
}

/// A key of a rule's direct limiter. `rule` is taken modulo the number of rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Target {
    pub(super) rule: usize,
    pub(super) client: u8,
    pub(super) plan: Plan,
}

/// `index` selects among the requests or receipts that the operation can apply to, modulo their
/// number. If there is none the operation does nothing, so that any subsequence is a valid case.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Operation {
    Request(Request),
    /// With `streams`, the handler keeps its `Charge` until `EndStream`.
    Respond {
        index: usize,
        counts: bool,
        streams: bool,
    },
    EndStream {
        index: usize,
    },
    HangUp {
        index: usize,
    },
    Add {
        index: usize,
        amount: u32,
    },
    Settle {
        index: usize,
        actual: u32,
    },
    Acquire {
        target: Target,
        cost: u32,
    },
    /// An `actual` of 0 is a refund.
    SettleReceipt {
        index: usize,
        actual: u32,
    },
    Peek(Target),
    Usage(Target),
    Block {
        target: Target,
        duration: u64,
    },
    Reset(Target),
    /// Changes a plan's limit at `index`, by `set_quota`, in the plan lookup or by a reload.
    SetLimit {
        target: Target,
        index: usize,
        count: u64,
        anniversary: u64,
    },
    Advance(u64),
}

impl Operation {
    pub(super) fn is_read(&self) -> bool {
        matches!(self, Self::Peek(_) | Self::Usage(_))
    }
}
