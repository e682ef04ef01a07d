//! The operations of a rule's direct limiter, and changes of limits.

use std::time::Duration;

use super::{
    AccountId, Driver, Identity, convert_decision, convert_verdict, system::DirectLimiter,
};
use crate::{
    rate_limit::Receipt,
    reference::{
        case::{KeySource, Plan, Target},
        model::{ChargeKind, Checked, Limit, MAX_DELAY, Query, Stage, Verdict},
    },
};

pub(super) struct HeldReceipt {
    id: usize,
    target: Target,
    /// The plan's limits when the charge was made.
    limits: Vec<Limit>,
    receipt: Receipt,
}

/// The header value that `client` usually sends, which is also its name for a direct limiter.
pub(super) fn format_key(source: KeySource, client: u8) -> String {
    match source {
        KeySource::ApiKey => format!("key-{client}"),
        KeySource::Authorization => format!("Bearer token-{client}"),
        KeySource::Organization => "acme".into(),
    }
}

pub(super) struct ResolvedTarget {
    pub(super) account: AccountId,
    pub(super) limiter: DirectLimiter,
    pub(super) key: String,
    pub(super) limits: Vec<Limit>,
}

fn build_read_query(limits: &[Limit]) -> Query<'_> {
    Query { limits, cost: 1, max_delay: MAX_DELAY, is_guess: false, is_read: true }
}

impl Driver {
    pub(super) fn resolve_target(&self, target: Target) -> ResolvedTarget {
        let index = target.rule % self.config.rules.len();
        let rule = &self.config.rules[index];
        let client = if rule.key == KeySource::Organization { 0 } else { target.client };
        let plan = if rule.plans.len() > 1 { target.plan } else { Plan::Free };
        ResolvedTarget {
            account: (index, Identity::Client(client)),
            limiter: self.system.get_limiter(index, plan),
            key: format_key(rule.key, client),
            limits: rule.select_limits(plan).to_vec(),
        }
    }

    pub(super) async fn acquire(&mut self, target: Target, cost: u32) -> Checked {
        let ResolvedTarget { account, limiter, key, limits } = self.resolve_target(target);
        let result = limiter.try_acquire(key.as_str(), cost).await;
        let verdict = match &result {
            Ok(_) => Verdict::Admitted { delay: 0 },
            Err(rejection) => convert_verdict(Some(rejection.reason()), rejection.retry_after()),
        };
        self.transcript.push(verdict);
        let (id, cost) = (self.allocate_id(), u64::from(cost));
        let account = self.get_account(account);
        account.record_plan(&limits);
        let query = Query { limits: &limits, cost, max_delay: 0, is_guess: false, is_read: false };
        account.check_verdict(&query, verdict)?;
        if let Ok(receipt) = result {
            account.admit(id, ChargeKind::default(), &limits, cost, 0);
            account.set_stage(id, Stage::Finished, &limits);
            self.receipts.push(HeldReceipt { id, target, limits, receipt });
        }
        Ok(())
    }

    pub(super) async fn settle_receipt(&mut self, index: usize, actual: u32) {
        let Some(index) = index.checked_rem(self.receipts.len()) else { return };
        let HeldReceipt { id, target, limits, receipt } = self.receipts.remove(index);
        let ResolvedTarget { account, limiter, .. } = self.resolve_target(target);
        let _ = match actual {
            0 => limiter.refund(receipt).await,
            _ => limiter.settle(receipt, actual).await,
        };
        self.get_account(account).settle(id, actual.into(), &limits);
    }

    pub(super) async fn check_peek(&mut self, target: Target) -> Checked {
        let ResolvedTarget { account, limiter, key, limits } = self.resolve_target(target);
        let verdict = convert_decision(limiter.peek(key.as_str()).await);
        self.get_account(account).check_verdict(&build_read_query(&limits), verdict)
    }

    pub(super) async fn check_usage(&mut self, target: Target) -> Checked {
        let ResolvedTarget { account, limiter, key, limits } = self.resolve_target(target);
        let usages = limiter.usage(key.as_str()).await.expect("the store is up");
        let account = self.get_account(account);
        for (index, limit) in limits.iter().enumerate() {
            let period = Duration::from_micros(limit.period);
            let usage = usages.iter().find(|usage| usage.of.period() == period);
            let usage = usage.expect("usage has an entry for each limit");
            account.check_usage(&build_read_query(&limits), index, usage.used)?;
            account.check_previous(limit, usage.previous)?;
        }
        Ok(())
    }

    /// Reads every named key under every plan.
    pub(super) async fn check_all_keys(&mut self) -> Checked {
        for (rule, identity) in Vec::from_iter(self.accounts.keys().copied()) {
            let Identity::Client(client) = identity else { continue };
            for plan in
                [Plan::Free, Plan::Paid].into_iter().take(self.config.rules[rule].plans.len())
            {
                self.check_usage(Target { rule, client, plan }).await?;
                self.check_peek(Target { rule, client, plan }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn block(&mut self, target: Target, duration: u64) {
        let ResolvedTarget { account, limiter, key, limits } = self.resolve_target(target);
        let _ = limiter.block(key.as_str(), Duration::from_micros(duration)).await;
        self.get_account(account).record_plan(&limits);
        self.get_account(account).block(duration);
    }

    pub(super) async fn reset(&mut self, target: Target) {
        let ResolvedTarget { account, limiter, key, .. } = self.resolve_target(target);
        let _ = limiter.reset(key.as_str()).await;
        self.get_account(account).reset();
    }

    pub(super) fn set_limit(&mut self, target: Target, index: usize, count: u64, anniversary: u64) {
        let rule_index = target.rule % self.config.rules.len();
        let plans = &mut self.config.rules[rule_index].plans;
        let limits = if target.plan == Plan::Paid { plans.last_mut() } else { plans.first_mut() };
        let limits = limits.expect("a rule has at least one plan");
        let index = index % limits.len();
        let anniversary = if self.config.is_policy { 0 } else { anniversary };
        let anniversary = limits[index].anniversary.map(|_| anniversary);
        limits[index] = Limit { count, capacity: count, anniversary, ..limits[index] };
        for (_, account) in self.accounts.iter_mut().filter(|(id, _)| id.0 == rule_index) {
            account.record_plan(limits);
        }
        self.system.update_limits(&self.config);
    }
}
