//! Limiters with no HTTP, each on one key: tower-weir's, and trypema's hybrid with its defaults.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::task::JoinSet;
use tower_weir::{Limiter, Quota, Redis, SlidingWindow};
use trypema::{
    RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize,
    hybrid::HybridRateLimiterProvider, redis::RedisKey,
};

use crate::{
    busiest::max_count_within,
    fleet::{
        contenders,
        load::{self, Target},
    },
};

const KEY: &str = "tenant";

#[derive(Clone)]
pub enum Contender {
    Weir(Limiter<Redis>),
    Trypema(Arc<HybridRateLimiterProvider>, RedisKey, RateLimit),
}

/// One instance of each, allowing `count` in so many `seconds`.
pub async fn both(url: &str, count: u32, seconds: u64) -> [Contender; 2] {
    let quota = Quota::per(count, Duration::from_secs(seconds));
    let backend = Redis::new(&contenders::store(url, true), "api", SlidingWindow::default(), quota);
    let hybrid = HybridRateLimiterProvider::builder(contenders::connect(url).await);
    let hybrid = hybrid.window_size(WindowSize::seconds_or_panic(seconds)).build().unwrap();
    let rate = RateLimit::per_second_or_panic(f64::from(count) / seconds as f64);
    [
        Contender::Weir(Limiter::new(backend)),
        Contender::Trypema(hybrid, KEY.try_into().unwrap(), rate),
    ]
}

impl Target for Contender {
    async fn admits(&self, _: usize) -> bool {
        match self {
            Self::Weir(limiter) => limiter.try_acquire(KEY, 1).await.is_ok(),
            // `try_inc` first is what its documentation advises for a hot path.
            Self::Trypema(hybrid, key, rate) => {
                let decision = match hybrid.absolute().try_inc(key.as_key_ref(), 1).unwrap() {
                    Some(decision) => decision,
                    None => hybrid.absolute().inc(key, rate, 1).await.unwrap(),
                };
                matches!(decision, RateLimitDecision::Allowed)
            }
        }
    }
}

/// Notes when each admitted request was asked and answered.
#[derive(Clone)]
struct Recorded(Contender, Arc<Mutex<Vec<(Instant, Instant)>>>);

impl Target for Recorded {
    async fn admits(&self, client: usize) -> bool {
        let asked = Instant::now();
        let is_admitted = self.0.admits(client).await;
        if is_admitted {
            let answered = Instant::now();
            self.1.lock().unwrap().push((asked, answered));
        }
        is_admitted
    }
}

/// Floods every instance for two and a half periods. Returns the most admitted in any one.
pub async fn most_admitted(instances: impl Iterator<Item = Contender>, period: Duration) -> f64 {
    let (spans, mut floods) = (Arc::<Mutex<_>>::default(), JoinSet::new());
    for instance in instances {
        floods.spawn(load::closed_over(Recorded(instance, spans.clone()), 4, 1, period * 5 / 2));
    }
    floods.join_all().await;
    max_count_within(period, std::mem::take(&mut spans.lock().unwrap())).into()
}
