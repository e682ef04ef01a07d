//! A key's recent rejections, which answer a flood without asking Redis.

use std::time::Duration;

use super::MAX_REPLY_AGE;
use crate::{
    backend::redis::client::Request,
    model::{Decision, Op, Reason},
};

const MAX_REJECTIONS: usize = 4;

#[derive(Default)]
pub(super) struct CachedRejections(Vec<CachedRejection>);

struct CachedRejection {
    op: Op,
    quota_hash: u64,
    decision: Decision,
    /// When the first of the consecutive rejections was received.
    full_since: u64,
    received: u64,
    expires: u64,
}

impl CachedRejection {
    /// The cost must be equal, since a larger one would have a longer wait.
    fn answers(&self, request: &Request) -> bool {
        let is_same_op = match (self.op, request.op) {
            (Op::Acquire { cost, max_delay: Duration::MAX, .. }, Op::Quote { cost: quoted }) => {
                cost == quoted
            }
            (cached, requested) => cached == requested,
        };
        is_same_op && self.quota_hash == request.quota_hash && request.sent < self.expires
    }
}

impl CachedRejections {
    pub(super) fn find(&self, request: &Request) -> Option<Decision> {
        let cached = self.0.iter().find(|cached| cached.answers(request))?;
        let (decision, age) = (cached.decision, request.sent.saturating_sub(cached.received));
        let (wait, allowance) = (decision.wait.saturating_sub(age), decision.allowance.aged(age));
        Some(Decision { wait, allowance, ..decision })
    }

    /// Caches `decision` if it is a rejection with a wait.
    pub(super) fn record(&mut self, request: &Request, decision: Decision, now: u64) {
        let &Request { op, quota_hash, .. } = request;
        if decision.retry_after().is_none() || !matches!(op, Op::Acquire { .. } | Op::Quote { .. })
        {
            return;
        }
        let is_same = |old: &CachedRejection| old.op == op && old.quota_hash == quota_hash;
        let previous = self.0.iter().find(|old| is_same(old) && now < old.expires + MAX_REPLY_AGE);
        let full_since = previous.map_or(now, |old| old.full_since);
        let mut lifetime = decision.wait.min(MAX_REPLY_AGE);
        // Charges that are about to be refunded, perhaps by another instance, may be all that fills
        // the key. So a rejection is cached only for as long as the key has been seen full.
        if decision.reason == Some(Reason::RateLimited) {
            lifetime = lifetime.min(now.saturating_sub(full_since));
        }
        self.0.retain(|old| old.expires > now && !is_same(old));
        if self.0.len() == MAX_REJECTIONS {
            self.0.remove(0);
        }
        self.0.reserve_exact(1);
        let expires = now + lifetime;
        self.0.push(CachedRejection {
            op,
            quota_hash,
            decision,
            full_since,
            received: now,
            expires,
        });
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}
