//! A [`Backend`] that runs each operation in the real Lua, at the time of a [`ManualClock`].

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::UNIX_EPOCH,
};

use super::{LuaServer, ScriptCall, Step};
use crate::{
    algorithm::AlgorithmConfig,
    backend::{Answer, interface::Backend, memory::Memory, redis::backend::RESERVATION_LIFETIME},
    model::{Limit, Op, OpContext},
    reference::LuaStore,
    util::{
        clock::{Clock, ManualClock},
        error::ConfigError,
    },
};

#[derive(Clone)]
struct SharedServer(Arc<Mutex<LuaServer>>);

impl SharedServer {
    /// A case that panics is reported and shrunk, so later cases ignore the poisoning.
    fn lock(&self) -> MutexGuard<'_, LuaServer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl dyn LuaStore {
    /// Starts a server, which stops when the store and its backends have been dropped.
    pub(crate) fn start() -> Arc<Self> {
        Arc::new(SharedServer(Arc::new(Mutex::new(LuaServer::new()))))
    }
}

impl LuaStore for SharedServer {
    fn delete_all_keys(&self) {
        self.lock().clear();
    }

    fn create_backend(
        &self,
        name: &str,
        algorithm: AlgorithmConfig,
        settings: Memory,
        clock: &ManualClock,
        answers_later: bool,
    ) -> Arc<dyn Backend> {
        let (server, name, clock) = (self.clone(), name.to_owned(), clock.clone());
        Arc::new(LuaBackend { server, name, algorithm, settings, clock, answers_later })
    }
}

struct LuaBackend {
    server: SharedServer,
    name: String,
    algorithm: AlgorithmConfig,
    /// Supplies the limits and validates quotas. It stores nothing.
    settings: Memory,
    clock: ManualClock,
    answers_later: bool,
}

impl Backend for LuaBackend {
    fn limits(&self) -> &[Limit] {
        self.settings.limits()
    }

    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        self.apply_with(key, limits, op, OpContext::default())
    }

    fn apply_with(&self, key: &[u8], limits: &[Limit], op: Op, context: OpContext) -> Answer {
        let now = self.clock.now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64;
        let config =
            AlgorithmConfig { reservation_lifetime: RESERVATION_LIFETIME, ..self.algorithm };
        let name = format!("{}:{}", self.name, key.escape_ascii());
        let call = ScriptCall::single(name, Step { config, limits, op, context, times: 1 }, now);
        let decision = self.server.lock().run(config, &call, now)[0];
        if !self.answers_later {
            return Answer::Now(decision);
        }
        let mut is_first_poll = true;
        Answer::Later(Box::pin(std::future::poll_fn(move |context| {
            if std::mem::take(&mut is_first_poll) {
                context.waker().wake_by_ref();
                return std::task::Poll::Pending;
            }
            std::task::Poll::Ready(decision)
        })))
    }

    fn check(&self, limits: &[Limit]) -> Result<(), ConfigError> {
        self.settings.check(limits)
    }

    fn delays(&self) -> bool {
        self.settings.delays()
    }

    fn clock(&self) -> Clock {
        (&self.clock).into()
    }
}
