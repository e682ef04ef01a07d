//! Bounds the number of pending jobs, and tracks the delivery of owed jobs: the settlements,
//! refunds and releases that must reach Redis even if no request waits for them.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::{oneshot, watch};

use crate::util::sync::lock;

/// The maximum number of pending requests, and separately of owed jobs.
const MAX_JOBS: usize = 65_536;
/// The maximum number of open prefetches. Each counts as owed, since it must be committed.
const MAX_PREFETCHES: usize = 16_384;

/// Each job holds a clone of one of the two tokens, so their reference counts are the backlog.
#[derive(Default)]
pub(crate) struct Backlog {
    requests: Arc<()>,
    owed: Arc<()>,
    lost: Arc<AtomicU64>,
    epoch: Mutex<Arc<FlushEpoch>>,
    /// Notifies each open prefetch of a flush.
    flushes: watch::Sender<()>,
}

/// The owed jobs between two flushes. Their tickets and the previous epoch hold references to it,
/// so its sender is dropped once they and all earlier jobs have finished.
#[derive(Default)]
struct FlushEpoch(OnceLock<(oneshot::Sender<()>, Arc<FlushEpoch>)>);

impl Drop for FlushEpoch {
    /// Unlinks the later epochs in a loop. The default drop recurses once for each flush.
    fn drop(&mut self) {
        let mut next = self.0.take();
        while let Some((_completion, epoch)) = next {
            next = Arc::into_inner(epoch).and_then(|mut epoch| epoch.0.take());
        }
    }
}

/// A job's permit in the backlog.
pub(crate) struct Ticket {
    _permit: Arc<()>,
    /// For an owed job that is not yet delivered: its epoch, and the counter of lost jobs.
    owed: Option<(Arc<FlushEpoch>, Arc<AtomicU64>)>,
}

impl Backlog {
    /// `None` if it is full. An owed job is then counted as lost.
    pub(crate) fn admit(&self, is_owed: bool) -> Option<Ticket> {
        let token = if is_owed { &self.owed } else { &self.requests };
        let owed = is_owed.then(|| (lock(&self.epoch).clone(), self.lost.clone()));
        let ticket = Ticket { _permit: token.clone(), owed };
        (Arc::strong_count(token) - 1 <= MAX_JOBS).then_some(ticket)
    }

    /// The ticket for a batch's commit, and a receiver of flushes. `None` if too many are open.
    pub(crate) fn open_batch(&self) -> Option<(Ticket, watch::Receiver<()>)> {
        let flushes = self.flushes.subscribe();
        let has_capacity =
            self.flushes.receiver_count() <= MAX_PREFETCHES && self.owed() < MAX_JOBS / 2;
        Some((has_capacity.then(|| self.admit(true))??, flushes))
    }

    /// Whether pending requests fill over half of the backlog, so that it may be rejecting some.
    pub(crate) fn is_crowded(&self) -> bool {
        Arc::strong_count(&self.requests) > MAX_JOBS / 2
    }

    pub(crate) fn owed(&self) -> usize {
        Arc::strong_count(&self.owed) - 1
    }

    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Closes once every job that is owed now has been delivered or lost.
    pub(crate) fn end_epoch(&self) -> oneshot::Receiver<()> {
        let ((completion, completed), next) = (oneshot::channel(), Arc::<FlushEpoch>::default());
        let epoch = std::mem::replace(&mut *lock(&self.epoch), next.clone());
        let _ = epoch.0.set((completion, next));
        self.flushes.send_replace(());
        completed
    }
}

impl Ticket {
    /// A ticket outside the backlog, for the transport's own jobs.
    pub(crate) fn free() -> Self {
        Self { _permit: Arc::new(()), owed: None }
    }

    pub(crate) fn is_owed(&self) -> bool {
        self.owed.is_some()
    }

    /// Marks the job as delivered or unnecessary, so that it is not counted as lost.
    pub(crate) fn mark_delivered(&mut self) {
        self.owed = None;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some((_, lost)) = &self.owed {
            lost.fetch_add(1, Relaxed);
        }
    }
}
