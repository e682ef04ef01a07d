//! The shedding of a layer: a shedder, and the closures that read a request for it.

use std::sync::Arc;

use http::{request::Parts, response};

use crate::{
    key::{Key, KeyExtractor},
    limiter::{
        breaker::Outcome,
        load_shed::{Entering, Priority, RequestOutcome, Shedder},
    },
    middleware::{
        breaker::Observed,
        options::{Keyed, Options},
    },
    model::{Reason, Rejection},
    response::grpc::is_error as is_grpc_error,
    telemetry::Reporter,
};

type Ranking = Arc<dyn Fn(&Parts) -> Priority + Send + Sync>;

#[derive(Clone)]
pub(crate) struct ShedRule {
    pub(crate) shedder: Shedder,
    pub(crate) options: Options,
    pub(super) key: Arc<dyn KeyExtractor>,
    pub(super) ranking: Option<Ranking>,
}

impl ShedRule {
    /// `None` if the request is exempt, or skipped for lack of its key. `priority` stands unless
    /// the rule has a ranking of its own.
    pub(crate) fn enter(
        &self,
        head: &Parts,
        priority: Priority,
    ) -> Option<Result<Entering, Rejection>> {
        if self.options.exempts(head) {
            return None;
        }
        let (mut key, reporter) = (Key::new(), &self.shedder.reporter);
        match self.options.key(&*self.key, head, &mut key, reporter) {
            // Without addresses it cannot be fair, but it can still protect the service.
            Keyed::Counted | Keyed::Anonymous | Keyed::Rejected(Reason::NoPeerAddress) => {}
            Keyed::Skipped => return None,
            Keyed::Rejected(reason) => return Some(Err(reporter.reject(reason, head))),
        }
        let priority = self.ranking.as_ref().map_or(priority, |rank| rank(head));
        Some(Ok(self.shedder.enter(&key, priority)))
    }

    pub(crate) fn key_for_hook(&self, head: &Parts) -> Option<Key> {
        self.options.key_for_hook(&*self.key, head, &self.shedder.reporter)
    }

    pub(super) fn rename(&mut self, name: &str) {
        self.reporter_mut().rename(name);
    }

    pub(super) fn reporter_mut(&mut self) -> &mut Reporter {
        Arc::make_mut(&mut self.shedder.reporter)
    }
}

pub(crate) fn classify_response(head: &response::Parts) -> RequestOutcome {
    match head.extensions.get::<Reason>() {
        Some(Reason::TimedOut) => RequestOutcome::Failed,
        // Another of this crate's layers refused it.
        Some(_) => RequestOutcome::Unused,
        None if Observed::Response(head).outcome() == Outcome::Failure => RequestOutcome::Failed,
        None if head.status.is_client_error() || is_grpc_error(&head.headers) => {
            RequestOutcome::Declined
        }
        None => RequestOutcome::Served,
    }
}
