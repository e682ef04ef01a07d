//! Applies a policy to a request, in one layer or on both sides of authentication.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use http::request::Parts;
use smallvec::SmallVec;
use tower_layer::Layer;

use super::{
    PolicyLayer, PolicyService, assemble::Assembly, config::schema::RuleFields, matcher::Matched,
    reload::Engine,
};
use crate::middleware::{
    rate::Charge,
    rules::{RuleSelector, Selection},
    service::Verdict,
};

/// A policy on both sides of an authentication layer. Made by [`PolicyLayer::around`].
///
/// Needs feature `policy`.
#[derive(Clone)]
#[must_use]
pub struct Around<L> {
    pub(super) before: PolicyLayer,
    pub(super) auth: L,
    pub(super) after: PolicyLayer,
}

impl<S, L: Layer<PolicyService<S>>> Layer<S> for Around<L> {
    type Service = PolicyService<L::Service>;

    fn layer(&self, inner: S) -> Self::Service {
        self.before.layer(self.auth.layer(self.after.layer(inner)))
    }
}

impl<L> fmt::Debug for Around<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Around").field("policy", &self.before).finish_non_exhaustive()
    }
}

/// A choice among the rules that have `before_auth`, and those that do not.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stages {
    before: bool,
    after: bool,
}

impl Stages {
    pub(super) const BEFORE: Self = Self { before: true, after: false };
    pub(super) const AFTER: Self = Self { before: false, after: true };
    pub(super) const BOTH: Self = Self { before: true, after: true };

    pub(super) fn include(self, rule: &RuleFields) -> bool {
        if rule.before_auth { self.before } else { self.after }
    }

    /// Removes the stages in `requested` from `self`, and returns those that `self` had.
    fn take(&mut self, requested: Self) -> Self {
        let taken =
            Self { before: self.before && requested.before, after: self.after && requested.after };
        *self = Self {
            before: self.before && !requested.before,
            after: self.after && !requested.after,
        };
        taken
    }
}

/// A request extension: the request's progress through each split policy.
#[derive(Clone, Default)]
struct PolicyProgress(SmallVec<StageProgress, 1>);

#[derive(Clone)]
struct StageProgress {
    engine: Arc<Engine>,
    /// The policy that it started under. A reload may move a rule from one stage to the other.
    assembly: Arc<Assembly>,
    pending: Stages,
}

/// The stages of a policy that one layer applies.
pub(super) struct StageGate {
    pub(super) engine: Arc<Engine>,
    pub(super) stages: Stages,
}

impl StageGate {
    /// The request's policy, and those of this layer's stages that no other layer has applied.
    fn visit(&self, head: &mut Parts) -> (Arc<Assembly>, Stages) {
        let PolicyProgress(entries) = head.extensions.get_or_insert_default();
        if let Some(visit) =
            entries.iter_mut().find(|visit| Arc::ptr_eq(&visit.engine, &self.engine))
        {
            return (visit.assembly.clone(), visit.pending.take(self.stages));
        }
        let (assembly, mut pending) = (self.engine.assembly.load_full(), Stages::BOTH);
        let stages = pending.take(self.stages);
        entries.push(StageProgress {
            engine: self.engine.clone(),
            assembly: assembly.clone(),
            pending,
        });
        (assembly, stages)
    }
}

impl RuleSelector for StageGate {
    fn select_and_apply(&self, head: &mut Parts) -> Verdict {
        if self.stages != Stages::BOTH || self.engine.is_split.load(Relaxed) {
            let (assembly, stages) = self.visit(head);
            return apply(&assembly, stages, head);
        }
        let assembly = self.engine.assembly.load();
        if assembly.has_before_auth {
            self.engine.unsplit_warning.call_once(|| {
                tracing::warn!(
                    "the policy has rules with before_auth, which this layer applies together with \
                     the others. To run them before authentication, add `policy.around(auth)` in \
                     place of the two layers"
                );
            });
        }
        apply(&assembly, Stages::BOTH, head)
    }
}

#[inline]
fn apply(assembly: &Assembly, stages: Stages, head: &mut Parts) -> Verdict {
    // A handler extracts its `Charge` whether or not a rule matches its request.
    if assembly.inserts_charge {
        head.extensions.get_or_insert_default::<Charge>();
    }
    let (mut matched, mut selection) = (Matched::new(), Selection::default());
    assembly.select(head, stages, &mut matched, &mut selection);
    assembly.rules.apply(&selection, head)
}
