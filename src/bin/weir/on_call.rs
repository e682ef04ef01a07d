//! `weir usage`, `block` and `reset`: one key of one rule, on the policy's Redis.

use std::{fmt::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tower_weir::{Decision, Policy, Reason, Usage, policy::Subject};

use crate::text::{self, Count};

#[derive(clap::Args)]
pub struct Target {
    /// The policy, in YAML
    policy: PathBuf,
    /// The rule's name
    rule: String,
    /// A value for each part of the rule's key, such as 192.0.2.7, alice or header:x-api-key=abc
    key: Vec<String>,
    /// The client's plan, if the rule has plans
    #[arg(long)]
    plan: Option<String>,
}

pub enum Action {
    Show,
    Block(Duration),
    Reset,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(target: &Target, action: Action) -> Result<String> {
    let Target { policy, rule, key, plan } = target;
    let subject = Subject::new(&Policy::from_file(policy)?, rule, plan.as_deref(), key)?;
    let Subject { store, limiter, key, description, .. } = &subject;
    store.ping().await.context("cannot reach the policy's Redis")?;
    let before = Standing::of(&subject).await?;
    let who = format!("{} under rule {}", text::line(description), text::line(rule));
    ensure!(
        !before.usage.is_empty(),
        "{who} is unlimited, so nothing is kept for it and it cannot be blocked"
    );
    match action {
        Action::Show => Ok(format!("{who}\n{}", before.describe())),
        Action::Block(duration) => {
            ensure!(
                !duration.is_zero(),
                "a block of 0 s does nothing: to lift one, use `weir reset`"
            );
            ensure!(
                !subject.is_dry_run,
                "rule {} is a dry run, so a block would refuse nothing",
                text::line(rule)
            );
            let decision = confirmed(limiter.block(key, duration).await)?;
            ensure!(decision.reason() == Some(Reason::Banned), "Redis did not record the block");
            Ok(format!("Blocked {who}\n{}", Standing::of(&subject).await?.describe()))
        }
        Action::Reset => {
            _ = confirmed(limiter.reset(key).await)?;
            store.flush().await?;
            if before.is_empty() {
                return Ok(format!("Found nothing to reset for {who}\n"));
            }
            Ok(format!("Reset {who}. It had:\n{}", before.describe()))
        }
    }
}

fn confirmed(decision: Decision) -> Result<Decision> {
    if decision.is_fallback() || decision.reason() == Some(Reason::StoreUnavailable) {
        bail!("Redis did not answer, so this may not have taken effect: try again");
    }
    Ok(decision)
}

struct Standing {
    usage: Vec<Usage>,
    /// What a request of cost 1 would get now.
    next: Decision,
}

impl Standing {
    async fn of(Subject { limiter, key, .. }: &Subject) -> Result<Self> {
        let usage = limiter.usage(key).await.context("Redis did not answer")?;
        Ok(Self { usage, next: confirmed(limiter.peek(key).await)? })
    }

    fn is_empty(&self) -> bool {
        self.next.is_admitted() && self.usage.iter().all(|it| it.used == 0)
    }

    fn describe(&self) -> String {
        let seconds =
            |span: Duration| text::span(Duration::from_secs(span.as_secs_f64().ceil() as u64));
        let mut out = String::new();
        for Usage { of, limit, used, reset, .. } in &self.usage {
            _ = write!(out, "  {of}: {} used of {}", Count(*used), Count(*limit));
            _ = if *used > 0 {
                writeln!(out, ", clear in {}", seconds(*reset))
            } else {
                writeln!(out)
            };
        }
        if let Some(wait) = self.next.retry_after() {
            let state =
                if self.next.reason() == Some(Reason::Banned) { "banned" } else { "limited" };
            _ = writeln!(out, "  {state} for {}", seconds(wait));
        }
        out
    }
}
