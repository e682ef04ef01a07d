use std::{collections::HashMap, sync::Arc};

use http::request::Parts;

use super::config::key_expr::Extractor;
use crate::{
    key::MissingKeyDetector,
    response::Responder,
    telemetry::{Hook, SettlementHook},
    util::clock::Clock,
};

pub(super) type Selector = Arc<dyn Fn(&Parts) -> Option<&str> + Send + Sync>;
pub(super) type CostFn = Arc<dyn Fn(&Parts) -> u32 + Send + Sync>;

/// The keys, costs and hooks that the application registers for every policy.
#[derive(Clone, Default)]
pub(super) struct Hooks {
    pub(super) keys: HashMap<String, (Extractor, MissingKeyDetector)>,
    pub(super) costs: HashMap<String, CostFn>,
    pub(super) plan: Option<Selector>,
    pub(super) on_decision: Option<Hook>,
    pub(super) on_settlement: Option<SettlementHook>,
    pub(super) responder: Responder,
    pub(super) clock: Clock,
    /// Set under forward-auth: whether the gateway can reject with a given status.
    pub(super) forward_auth: Option<fn(u16) -> bool>,
}

/// Lets the reference model's tests run a policy's rules on a backend of their own.
#[cfg(all(test, feature = "redis"))]
pub(super) mod backend_factory {
    use std::{cell::RefCell, sync::Arc};

    use crate::{
        algorithm::AlgorithmConfig,
        backend::{Backend, Memory},
        policy::layer::PolicyLayer,
    };

    /// Takes the rule's name, its algorithm, and the backend that it would have in memory.
    type Factory = Box<dyn Fn(&str, AlgorithmConfig, Memory) -> Arc<dyn Backend>>;

    thread_local!(static FACTORY: RefCell<Option<Factory>> = const { RefCell::new(None) });

    impl PolicyLayer {
        /// Applies to every policy that this thread builds or reloads from now on.
        pub(crate) fn set_backend_factory(factory: Option<Factory>) {
            FACTORY.set(factory);
        }
    }

    pub(in crate::policy) fn create_backend(
        name: &str,
        algorithm: AlgorithmConfig,
        memory: Memory,
    ) -> Option<Arc<dyn Backend>> {
        FACTORY.with_borrow(|factory| Some(factory.as_ref()?(name, algorithm, memory)))
    }
}
