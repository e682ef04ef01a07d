use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, Once},
};

use http::request::Parts;

use super::{
    event::{Event, Hook, SettlementHook},
    throttle::Throttle,
};
use crate::{
    key::Key,
    model::{Decision, Reason, Rejection},
    util::{key_table::Stats, sync::lock},
};

/// One limiter's name, hook, log and metrics.
pub(crate) struct Reporter {
    pub(crate) name: &'static str,
    pub(crate) hook: Option<Hook>,
    pub(crate) settlement_hook: Option<SettlementHook>,
    pub(crate) dry_run: bool,
    /// The reason for which this kind of limiter normally rejects.
    default_reason: Reason,
    rejection_throttle: Throttle,
    no_peer_warning: Once,
    upgrade_warning: Once,
    #[cfg(feature = "metrics")]
    meters: std::sync::OnceLock<Box<super::meters::Meters>>,
}

/// Copies the settings. The copy may be renamed, so it starts its own throttle and meters.
impl Clone for Reporter {
    fn clone(&self) -> Self {
        Self {
            hook: self.hook.clone(),
            settlement_hook: self.settlement_hook.clone(),
            dry_run: self.dry_run,
            ..Self::new(self.name, self.default_reason)
        }
    }
}

/// Keeps one copy of each distinct name for the life of the process, which lets a
/// [`Rejection`](crate::Rejection) name its limit and still be `Copy`. Names come from settings,
/// never from traffic.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = lock(&NAMES);
    let name = names.get(name).copied().unwrap_or_else(|| String::from(name).leak());
    names.insert(name);
    name
}

impl Reporter {
    pub(crate) fn new(name: &str, default_reason: Reason) -> Self {
        Self {
            name: intern(name),
            hook: None,
            settlement_hook: None,
            dry_run: false,
            default_reason,
            rejection_throttle: Throttle::default(),
            no_peer_warning: Once::new(),
            upgrade_warning: Once::new(),
            #[cfg(feature = "metrics")]
            meters: std::sync::OnceLock::new(),
        }
    }

    pub(crate) fn rename(&mut self, name: &str) {
        *self = Self { name: intern(name), ..self.clone() };
    }

    /// A copy for the direct limiter of a layer, which enforces even if the layer is a dry run.
    pub(crate) fn enforcing(self: &Arc<Self>) -> Arc<Self> {
        if self.dry_run {
            Arc::new(Self { dry_run: false, ..(**self).clone() })
        } else {
            self.clone()
        }
    }

    /// Counts the decision in the metrics, and tells the hook and the log.
    #[inline]
    pub(crate) fn report(&self, decision: &Decision, request: Option<&Parts>) {
        self.count(decision, || None);
        self.notify(decision, request, None);
    }

    /// Reports a rejection that waiting will not change, such as for lack of a key.
    pub(crate) fn reject(&self, reason: Reason, request: &Parts) -> Rejection {
        self.report(&Decision::refuse(reason), Some(request));
        Rejection::by(self.name, reason, 0)
    }

    /// `stats` is called about once a second, and only when metrics are recorded.
    #[inline]
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn count(&self, decision: &Decision, stats: impl FnOnce() -> Option<Stats>) {
        #[cfg(feature = "metrics")]
        self.meters
            .get_or_init(|| {
                super::meters::Meters::new(self.name, self.default_reason, self.dry_run).into()
            })
            .record(decision, stats);
    }

    #[inline]
    pub(crate) fn notify(&self, decision: &Decision, request: Option<&Parts>, key: Option<&Key>) {
        self.notify_with_cost(decision, request, key, 1);
    }

    #[inline]
    pub(crate) fn notify_with_cost(
        &self,
        decision: &Decision,
        request: Option<&Parts>,
        key: Option<&Key>,
        cost: u32,
    ) {
        if let Some(hook) = &self.hook {
            let is_keyless =
                matches!(decision.reason, Some(Reason::MissingKey | Reason::NoPeerAddress));
            let key = key.filter(|_| !is_keyless);
            hook(&Event {
                name: self.name,
                decision: *decision,
                cost,
                dry_run: self.dry_run,
                request,
                key,
            });
        }
        if let Some(reason) = decision.reason {
            self.log(reason);
        }
    }

    /// Counts a request whose plan lookup failed. Unless `is_guess`, its last known plan applied.
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn count_plan_failure(&self, is_guess: bool) {
        #[cfg(feature = "metrics")]
        metrics::counter!(
            "weir_plan_lookup_failures_total",
            "limiter" => self.name,
            "plan" => if is_guess { "guessed" } else { "last_known" },
        )
        .increment(1);
    }

    pub(crate) fn warn_of_released_upgrade_permit(&self) {
        self.upgrade_warning.call_once(|| {
            tracing::warn!(
                limiter = self.name,
                "a connection was upgraded and its permit freed, so this cap does not limit open \
                 sockets. To count them, move a `tower_weir::KeptPermit` into the socket's task"
            );
        });
    }

    fn log(&self, reason: Reason) {
        let (limiter, dry_run) = (self.name, self.dry_run);
        if reason == Reason::NoPeerAddress {
            self.no_peer_warning.call_once(|| {
                tracing::error!(
                    limiter,
                    "the server gives no peer address, so clients cannot be told apart. On axum, serve \
                     `app.into_make_service_with_connect_info::<SocketAddr>()`, and in tests add \
                     `MockConnectInfo` outside this layer. On tonic, turn on feature `tonic`. \
                     Elsewhere, insert a `tower_weir::key::Peer` into each request's extensions"
                );
            });
        } else if tracing::enabled!(tracing::Level::INFO)
            && let Some(count) = self.rejection_throttle.due()
        {
            tracing::info!(limiter, reason = reason.label(), count, dry_run, "refused requests");
        }
    }
}
