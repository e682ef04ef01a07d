//! The limiters' time source. Times are microseconds since the Unix epoch.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, LazyLock, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::Poll,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::{sync::oneshot, time::Instant};

use super::sync::lock;

pub(crate) const SECOND: u64 = 1_000_000;
/// Test clocks start at a midnight, UTC, so that fixed windows open at their time zero.
const TEST_START: u64 = 20_000 * 86_400 * SECOND;
/// About 70 years. Longer durations are clamped to this, so that sums of times stay exact in Lua.
pub(crate) const FOREVER: u64 = 1 << 51;

pub(crate) type Sleep = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

#[inline]
pub(crate) fn micros(duration: Duration) -> u64 {
    let part = duration.subsec_nanos().div_ceil(1_000).into();
    duration.as_secs().saturating_mul(SECOND).saturating_add(part).min(FOREVER)
}

/// A monotonic instant and its Unix time. Read once, so that a step of the wall clock has no
/// effect.
#[expect(clippy::disallowed_methods)]
static ORIGIN: LazyLock<(std::time::Instant, u64)> = LazyLock::new(|| {
    let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    (std::time::Instant::now(), unix.as_micros() as u64)
});

/// Where a limiter or breaker gets its time. The default is the system's monotonic clock.
///
/// In tests, use [`Clock::tokio`] with `tokio::time::pause`, or a [`ManualClock`].
#[derive(Clone, Debug)]
pub struct Clock(TimeSource);

#[derive(Clone, Debug)]
enum TimeSource {
    System,
    Tokio(Instant),
    Manual(ManualClock),
}

impl Default for Clock {
    fn default() -> Self {
        Self(TimeSource::System)
    }
}

impl Clock {
    /// Follows tokio's clock, so that it stops and jumps with `tokio::time::pause` and `advance`.
    /// It starts at a midnight, UTC.
    pub fn tokio() -> Self {
        Self(TimeSource::Tokio(Instant::now()))
    }

    #[inline]
    pub(crate) fn now(&self) -> u64 {
        match &self.0 {
            TimeSource::System => {
                let (start, unix) = *ORIGIN;
                let elapsed = start.elapsed();
                unix + elapsed.as_secs() * SECOND + u64::from(elapsed.subsec_micros())
            }
            TimeSource::Tokio(start) => TEST_START + micros(start.elapsed()),
            TimeSource::Manual(manual) => manual.0.time.load(SeqCst),
        }
    }

    /// The wall-clock time, which advances while the host is suspended and may step either way.
    #[expect(clippy::disallowed_methods)]
    pub(crate) fn wall(&self) -> u64 {
        match self.0 {
            TimeSource::System => SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |elapsed| elapsed.as_micros() as u64),
            _ => self.now(),
        }
    }

    /// The output of `future`, or `None` if `deadline` comes first.
    pub(crate) async fn timeout_at<T>(
        &self,
        deadline: u64,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut future, mut sleep) =
            (pin!(future), self.sleep(deadline.saturating_sub(self.now())));
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => sleep.as_mut().poll(cx).map(|()| None),
        })
        .await
    }

    /// Finishes `duration` microseconds after this call.
    pub(crate) fn sleep(&self, duration: u64) -> Sleep {
        let TimeSource::Manual(ManualClock(manual)) = &self.0 else {
            let deadline = Instant::now() + Duration::from_micros(duration.min(FOREVER));
            return Box::pin(async move { tokio::time::sleep_until(deadline).await });
        };
        let ((wake, woken), manual) = (oneshot::channel(), manual.clone());
        lock(&manual.sleepers).entry(self.now().saturating_add(duration)).or_default().push(wake);
        manual.wake_due();
        // It holds the clock, so that dropping every other handle does not end the sleep.
        Box::pin(async move { drop((woken.await, manual)) })
    }
}

/// A clock that can be replaced through a shared reference, and is read without a lock.
#[derive(Default)]
pub(crate) struct ClockCell {
    clock: Clock,
    replacement: OnceLock<Box<Self>>,
}

impl ClockCell {
    pub(crate) fn new(clock: Clock) -> Self {
        Self { clock, replacement: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn get(&self) -> &Clock {
        self.replacement.get().map_or(&self.clock, |replacement| replacement.get())
    }

    pub(crate) fn set(&self, clock: Clock) {
        if let Err(cell) = self.replacement.set(Box::new(Self::new(clock))) {
            self.replacement.wait().set(cell.clock);
        }
    }
}

/// A clock that moves only when told to. Clones share one time.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{Limiter, ManualClock, Memory, Quota, SlidingLog};
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(1)).clock(&clock));
/// assert!(limiter.try_acquire("ann", 1).now().is_ok());
/// assert!(limiter.try_acquire("ann", 1).now().is_err());
/// clock.advance(Duration::from_mins(1));
/// assert!(limiter.try_acquire("ann", 1).now().is_ok());
/// ```
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<Manual>);

#[derive(Debug)]
struct Manual {
    time: AtomicU64,
    /// By deadline. Dropping a sender ends its sleep.
    sleepers: Mutex<BTreeMap<u64, Vec<oneshot::Sender<()>>>>,
}

impl Manual {
    fn wake_due(&self) {
        let mut sleepers = lock(&self.sleepers);
        while let Some(first) = sleepers.first_entry()
            && *first.key() <= self.time.load(SeqCst)
        {
            first.remove();
        }
    }
}

impl ManualClock {
    /// A clock that starts at a midnight, UTC.
    pub fn new() -> Self {
        Self(Arc::new(Manual { time: AtomicU64::new(TEST_START), sleepers: Mutex::default() }))
    }

    /// The current time.
    pub fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.0.time.load(SeqCst))
    }

    /// Moves it forward, and wakes whatever was waiting for that time.
    pub fn advance(&self, by: Duration) {
        self.0.time.fetch_add(micros(by), SeqCst);
        self.0.wake_due();
    }

    /// Moves it to any time, an earlier one included.
    pub fn set(&self, to: SystemTime) {
        let time = to.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64);
        if self.0.time.swap(time, SeqCst) < time {
            self.0.wake_due();
        }
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl From<&ManualClock> for Clock {
    fn from(clock: &ManualClock) -> Self {
        Self(TimeSource::Manual(clock.clone()))
    }
}
