//! Sends a request, and checks each rule's decision.

use std::{mem, net::IpAddr, time::Duration};

use tower::ServiceExt;

use super::{
    AccountId, Driver, Identity, convert_decision,
    direct::format_key,
    in_flight::{InFlight, ResponseFuture},
    system::{LOOKUP_TIMEOUT, get_header_name},
};
use crate::{
    Reason,
    key::{Key, Peer},
    reference::{
        case::{CostSource, Credential, KeySource, Plan, Request, Target},
        model::{
            Algorithm, BanTrigger, ChargeKind, Checked, DAY, Limit, MAX_DELAY, Query, SECOND,
            Stage, Verdict, ensure, find_capacity,
        },
    },
};

/// What one request asks of one rule.
#[derive(Clone)]
pub(super) struct Claim {
    pub(super) account: AccountId,
    pub(super) kind: ChargeKind,
    pub(super) limits: Vec<Limit>,
    pub(super) cost: u64,
    /// The most that may be charged in place of `cost`.
    max_cost: u64,
    plan: Plan,
    /// From the decision hook, if it reported this rule.
    verdict: Option<Verdict>,
    key: Option<Key>,
}

impl Claim {
    pub(super) fn to_query(&self) -> Query<'_> {
        let (cost, is_guess) = (self.cost, self.kind.is_guess);
        Query { limits: &self.limits, cost, max_delay: MAX_DELAY, is_guess, is_read: false }
    }

    /// Checks and records the cost that the decision hook reported for an admission.
    fn record_cost(&mut self, cost: u64) -> Checked {
        let expected = self.cost..=self.max_cost;
        let is_expected = expected.contains(&cost);
        ensure!(is_expected, ExactAccounting, "a wrong cost", "cost {cost}, expected {expected:?}");
        self.cost = cost;
        Ok(())
    }

    fn is_rejected(&self) -> bool {
        !matches!(self.verdict, None | Some(Verdict::Admitted { .. }))
    }
}

fn build_http_request(id: usize, request: Request) -> http::Request<()> {
    let peer = Peer::Ip(IpAddr::from([192, 0, 2, request.client + 1]));
    let mut builder = http::Request::builder().extension(id).extension(request).extension(peer);
    for source in [KeySource::ApiKey, KeySource::Authorization, KeySource::Organization] {
        let value = format_key(source, request.client);
        builder = match request.credential {
            Credential::Usual => builder.header(get_header_name(source), value),
            Credential::LowercaseScheme => {
                builder.header(get_header_name(source), value.to_lowercase())
            }
            Credential::Missing => builder,
        };
    }
    builder.body(()).unwrap()
}

impl Driver {
    pub(super) async fn send_and_retry(&mut self, mut request: Request) -> Checked {
        let has_lookup =
            !self.config.is_policy && self.config.rules.iter().any(|rule| rule.plans.len() > 1);
        if !has_lookup && request.plan != Plan::Paid {
            request.plan = Plan::Free;
        }
        // What an oversized estimate reserves is read by name, and a keyless request has none.
        if request.credential == Credential::Missing {
            for rule in self.config.rules.iter().filter(|rule| rule.cost == CostSource::Estimate) {
                request.cost =
                    request.cost.min(find_capacity(rule.select_limits(request.plan)) as u32);
            }
        }
        let is_alone = self.requests.is_empty() && matches!(request.plan, Plan::Free | Plan::Paid);
        if let Some(wait @ 1..) = self.send_request(request).await?
            && request.retries
            && is_alone
            && wait <= 2 * DAY
        {
            self.advance_clock(wait).await?;
            let again = self.send_request(request).await?;
            ensure!(
                again.is_none(),
                TrueRetryAfter,
                "a retry was rejected",
                "waited {wait} us, then got {again:?}"
            );
        }
        Ok(())
    }

    /// Returns the wait if a rate limit rejected the request, or 0 if no wait would help.
    async fn send_request(&mut self, request: Request) -> Checked<Option<u64>> {
        let id = self.allocate_id();
        let call = self.system.app.clone().oneshot(build_http_request(id, request));
        let mut future = ResponseFuture::new(call);
        if matches!(request.plan, Plan::LookupTimesOut | Plan::LookupCancelled) {
            future.poll_until_idle().await;
            if request.plan == Plan::LookupCancelled {
                return Ok(None);
            }
            tokio::time::advance(Duration::from_micros(LOOKUP_TIMEOUT)).await;
            self.advance_clock(LOOKUP_TIMEOUT).await?;
        }
        let mut claims = Vec::new();
        for rule in 0..self.config.rules.len() {
            claims.push(self.build_claim(rule, request).await);
        }
        self.system.shared.lock().unwrap().events.clear();
        future.poll_until_idle().await;
        let events = mem::take(&mut self.system.shared.lock().unwrap().events);
        for (name, decision, key, cost) in events {
            if let Some(index) = name.strip_prefix('r') {
                let claim: &mut Claim = &mut claims[index.parse::<usize>().unwrap()];
                (claim.verdict, claim.key) = (Some(convert_decision(decision)), key);
                if decision.is_admitted() {
                    claim.record_cost(cost.into())?;
                }
            }
        }
        self.transcript.extend(claims.iter().filter_map(|claim| claim.verdict));
        let is_enforced = Vec::from_iter(self.config.rules.iter().map(|rule| !rule.is_dry_run));
        let is_rejected = claims.iter().any(|it| it.is_rejected() && is_enforced[it.account.0]);
        let (mut wait, mut delay) = (0, 0);
        for claim in &claims {
            self.check_claim(claim, is_rejected).await?;
            match claim.verdict.filter(|_| is_enforced[claim.account.0]) {
                Some(Verdict::Admitted { delay: own }) => delay = delay.max(own),
                Some(Verdict::Limited { wait: own } | Verdict::Banned { wait: own }) => {
                    wait = wait.max(own)
                }
                Some(Verdict::TooCostly) => wait = u64::MAX,
                None => {}
            }
        }
        if is_rejected {
            check_rejection(&future, wait)?;
            // The longest wait must also suffice for the rules that reported no decision.
            for claim in
                claims.iter().filter(|it| it.verdict.is_none() && is_enforced[it.account.0])
            {
                if wait != u64::MAX && !claim.kind.is_guess {
                    let query = Query { is_read: true, ..claim.to_query() };
                    self.get_account(claim.account).check_retry(&query, wait)?;
                }
            }
        }
        claims.retain(|claim| !claim.is_rejected());
        for claim in &claims {
            let own_delay =
                if let Some(Verdict::Admitted { delay }) = claim.verdict { delay } else { 0 };
            let account = self.get_account(claim.account);
            if is_rejected {
                // The rule may have been charged and refunded, or only read.
                account.widen_guessed_periods();
            }
            account.admit(id, claim.kind, &claim.limits, claim.cost, own_delay);
            if is_rejected {
                account.set_stage(id, Stage::Released, &claim.limits);
            }
        }
        if is_rejected {
            return Ok(Some(if wait == u64::MAX { 0 } else { wait }));
        }
        let mut in_flight = InFlight::new(id, future, claims, self.read_clock() + delay);
        let stage = if self.config.cap.is_some() { Stage::Queued } else { Stage::Delayed };
        in_flight.set_stage(&mut self.accounts, stage);
        self.requests.push(in_flight);
        Ok(None)
    }

    async fn build_claim(&mut self, index: usize, request: Request) -> Claim {
        let rule = &self.config.rules[index];
        let plan = if rule.plans.len() > 1 { request.plan } else { Plan::Free };
        let target = self.resolve_target(Target { rule: index, client: request.client, plan });
        let identity = match request.credential {
            Credential::Missing if rule.shares_missing_key => Identity::Shared,
            Credential::Missing => Identity::Address(request.client),
            _ => target.account.1,
        };
        let kind = ChargeKind {
            is_estimate: rule.cost == CostSource::Estimate,
            has_count_if: rule.has_count_if,
            has_ban: rule.ban.is_some(),
            is_guess: !matches!(plan, Plan::Free | Plan::Paid),
        };
        let mut cost = if rule.cost == CostSource::One { 1 } else { request.cost.into() };
        let (capacity, mut max_cost) = (find_capacity(&target.limits), cost);
        // An estimate above the limit reserves what remains, and at least 1.
        if kind.is_estimate && cost > capacity {
            let allowance = target.limiter.peek(target.key.as_str()).await.allowance();
            cost = allowance.map_or(0, |allowance| allowance.remaining_u64()).max(1);
            // A leaky bucket's `remaining` is also limited by `max_delay`, and one cost is not.
            max_cost = if rule.algorithm == Algorithm::LeakyBucket { capacity } else { cost };
            // A guess may see another calendar period than the `peek` did.
            if kind.is_guess && target.limits.iter().any(|limit| limit.anniversary.is_some()) {
                (cost, max_cost) = (1, capacity);
            }
        }
        let (account, limits) = ((index, identity), target.limits);
        Claim { account, kind, limits, cost, max_cost, plan, verdict: None, key: None }
    }

    async fn check_claim(&mut self, claim: &Claim, is_request_rejected: bool) -> Checked {
        self.get_account(claim.account).record_plan(&claim.limits);
        let trigger = match claim.verdict {
            _ if claim.kind.has_count_if => BanTrigger::Never,
            Some(Verdict::Admitted { .. } | Verdict::TooCostly) => BanTrigger::Never,
            // Another rule may reject the request before this one is charged.
            _ if self.config.rules.len() > 1 => BanTrigger::Optional,
            _ => BanTrigger::Required,
        };
        self.check_ban(claim, claim.cost, trigger).await?;
        let verdict =
            claim.verdict.or((!is_request_rejected).then_some(Verdict::Admitted { delay: 0 }));
        match verdict {
            Some(verdict) => {
                self.get_account(claim.account).check_verdict(&claim.to_query(), verdict)
            }
            None => Ok(()),
        }
    }

    /// Reads whether the claim's key is banned now, and checks that against the model.
    pub(super) async fn check_ban(
        &mut self,
        claim: &Claim,
        cost: u64,
        trigger: BanTrigger,
    ) -> Checked {
        let (rule, identity) = claim.account;
        let Some(duration) = self.config.rules[rule].ban else { return Ok(()) };
        let trigger = match identity {
            _ if claim.kind.is_guess => BanTrigger::Never,
            Identity::Address(_) => BanTrigger::Never,
            Identity::Client(_) | Identity::Shared => trigger,
        };
        let client = if let Identity::Client(client) = identity { client } else { 0 };
        let target = self.resolve_target(Target { rule, client, plan: claim.plan });
        // A count of 0 hides a ban behind `TooCostly`, so read under a count of 1.
        let limiter = match find_capacity(&target.limits) {
            0 => target.limiter.with_quota(crate::Quota::per_hour(1)).unwrap(),
            _ => target.limiter,
        };
        let decision = match (identity, &claim.key) {
            (Identity::Client(_), _) => limiter.peek(target.key.as_str()).await,
            (_, Some(key)) => limiter.peek(key.clone()).await,
            (_, None) => return Ok(()),
        };
        let (query, is_banned) =
            (Query { cost, ..claim.to_query() }, decision.reason() == Some(Reason::Banned));
        self.get_account(claim.account).check_ban(&query, trigger, is_banned, duration)
    }
}

/// Checks that the response is a 429 whose `Retry-After` is `wait`, or absent for `u64::MAX`.
fn check_rejection(future: &ResponseFuture, wait: u64) -> Checked {
    let status = future.response.as_ref().map(|response| response.status().as_u16());
    ensure!(status == Some(429), NeverOver, "a rejection was not enforced", "status {status:?}");
    let header = future.response.as_ref().and_then(|it| it.headers().get("retry-after"));
    let seconds = header.map(|value| value.to_str().unwrap().parse::<u64>().unwrap());
    let expected = (wait != u64::MAX).then(|| wait.div_ceil(SECOND));
    ensure!(
        seconds == expected,
        TrueRetryAfter,
        "a wrong header",
        "Retry-After {seconds:?}, expected {expected:?}"
    );
    Ok(())
}
