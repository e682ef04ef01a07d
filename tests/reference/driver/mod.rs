//! Runs a case through the real system, and reports each event to the model.

mod admission;
mod direct;
mod in_flight;
mod policy_file;
mod system;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use tokio::runtime;

use super::{
    LuaStore,
    case::{Case, Config, Operation},
    model::{Account, Checked, Invariant, SECOND, Verdict, Violation, ensure},
};
use crate::{Decision, ManualClock, Reason};
pub(super) use policy_file::format_limits;

/// A reservation on the Lua is renewed this often, so a longer clock jump can outlast it.
const RENEWAL_INTERVAL: u64 = 5 * SECOND;

/// Whose allowance a rule charges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    Client(u8),
    /// A request with no key, by its client address.
    Address(u8),
    /// All requests with no key, under `OnMissing::Share`.
    Shared,
}

/// A rule's index, and an identity.
type AccountId = (usize, Identity);

struct Driver {
    config: Config,
    is_on_lua: bool,
    clock: ManualClock,
    system: system::System,
    accounts: BTreeMap<AccountId, Account>,
    requests: Vec<in_flight::InFlight>,
    receipts: Vec<direct::HeldReceipt>,
    next_id: usize,
    /// Every decision that was not a read.
    transcript: Vec<Verdict>,
}

/// Runs `case`, and then again without its reads, which must not change any decision.
pub(super) fn check_case(case: &Case, store: Option<&Arc<dyn LuaStore>>) -> Checked {
    let with_reads = run_case(case, store)?;
    if case.operations.iter().any(Operation::is_read) {
        let mut case = case.clone();
        case.operations.retain(|operation| !operation.is_read());
        let without_reads = run_case(&case, store)?;
        let difference = with_reads.iter().zip(&without_reads).find(|(a, b)| a != b);
        ensure!(
            difference.is_none(),
            ReadsChangeNothing,
            "a read changed a decision",
            "with and without reads: {difference:?}"
        );
    }
    Ok(())
}

fn run_case(case: &Case, store: Option<&Arc<dyn LuaStore>>) -> Checked<Vec<Verdict>> {
    store.inspect(|store| store.delete_all_keys());
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let run = async {
        let clock = ManualClock::new();
        let mut driver = Driver {
            config: case.config.clone(),
            is_on_lua: store.is_some(),
            system: system::System::new(&case.config, &clock, store),
            clock,
            accounts: BTreeMap::new(),
            requests: Vec::new(),
            receipts: Vec::new(),
            next_id: 0,
            transcript: Vec::new(),
        };
        for operation in &case.operations {
            driver.apply_operation(operation).await?;
            driver.run_until_idle().await?;
        }
        driver.check_at_rest().await?;
        Ok(driver.transcript)
    };
    catch_unwind(AssertUnwindSafe(|| runtime.unwrap().block_on(run))).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str);
        let detail = message.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default().into();
        Err(Violation { invariant: Invariant::NoPanics, check: "a panic", detail })
    })
}

fn convert_verdict(reason: Option<Reason>, wait: Option<Duration>) -> Verdict {
    let wait = wait.unwrap_or_default().as_micros() as u64;
    match reason {
        None => Verdict::Admitted { delay: wait },
        Some(Reason::RateLimited) => Verdict::Limited { wait },
        Some(Reason::Banned) => Verdict::Banned { wait },
        Some(Reason::TooCostly) => Verdict::TooCostly,
        Some(reason) => panic!("a rate limit rejected with the unexpected reason {reason:?}"),
    }
}

fn convert_decision(decision: Decision) -> Verdict {
    convert_verdict(decision.reason(), decision.retry_after().or(Some(decision.delay())))
}

/// Lets the crate's background tasks run.
async fn run_tasks() {
    for _ in 0..3 {
        tokio::task::yield_now().await;
    }
}

impl Driver {
    async fn apply_operation(&mut self, operation: &Operation) -> Checked {
        match *operation {
            Operation::Request(request) => return self.send_and_retry(request).await,
            Operation::Respond { index, counts, streams } => {
                return self.respond(index, counts, streams).await;
            }
            Operation::EndStream { index } => return self.end_stream(index).await,
            Operation::HangUp { index } => self.hang_up(index),
            Operation::Add { index, amount } => {
                return self.report_cost(index, amount, false).await;
            }
            Operation::Settle { index, actual } => {
                return self.report_cost(index, actual, true).await;
            }
            Operation::Acquire { target, cost } => return self.acquire(target, cost).await,
            Operation::SettleReceipt { index, actual } => self.settle_receipt(index, actual).await,
            Operation::Peek(target) => return self.check_peek(target).await,
            Operation::Usage(target) => return self.check_usage(target).await,
            Operation::Block { target, duration } => self.block(target, duration).await,
            Operation::Reset(target) => self.reset(target).await,
            Operation::SetLimit { target, index, count, anniversary } => {
                self.set_limit(target, index, count, anniversary);
            }
            Operation::Advance(duration) => return self.advance_clock(duration).await,
        }
        Ok(())
    }

    fn read_clock(&self) -> u64 {
        self.clock.now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64
    }

    fn allocate_id(&mut self) -> usize {
        self.next_id += 1;
        self.next_id
    }

    fn get_account(&mut self, id: AccountId) -> &mut Account {
        let (now, rule) = (self.read_clock(), &self.config.rules[id.0]);
        let create = || Account::new(rule.algorithm, rule.plans[0].len(), now);
        self.accounts.entry(id).or_insert_with(create)
    }

    async fn advance_clock(&mut self, duration: u64) -> Checked {
        self.clock.advance(Duration::from_micros(duration));
        let (now, may_lapse) = (self.read_clock(), self.is_on_lua && duration > RENEWAL_INTERVAL);
        self.accounts.values_mut().for_each(|account| account.advance_to(now, may_lapse));
        self.check_stream_bans().await?;
        self.run_until_idle().await
    }

    /// Ends every request, and checks that the bills are exact and that nothing is left running.
    async fn check_at_rest(&mut self) -> Checked {
        while !self.requests.is_empty() {
            self.end_stream(0).await?;
            self.hang_up(0);
            self.run_until_idle().await?;
        }
        self.receipts.clear();
        self.check_all_keys().await?;
        self.advance_clock(4 * RENEWAL_INTERVAL).await?;
        let task_count = runtime::Handle::current().metrics().num_alive_tasks();
        ensure!(task_count == 0, NoLeaks, "a task is left", "{task_count} tasks are alive at rest");
        self.check_all_keys().await
    }
}
