//! Streams that report their cost as they go.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tower_weir::{
    Limit,
    backend::{Answer, Op},
};

use super::*;

on_each_backend!(
    usage_of_an_idle_stream_reaches_the_store,
    a_stream_learns_that_its_quota_is_spent
);

async fn usage_of_an_idle_stream_reaches_the_store(fleet: Fleet) {
    let layer = fleet.layer("tokens", Quota::per_hour(1_000)).estimate(|_| 50);
    let (limiter, (app, charges)) = (layer.limiter(), keep_charges(layer));
    assert_eq!(status(&app, get("/")).await, 200);
    for (added, total) in [(100, 100), (4_900, 5_000)] {
        charges.lock().unwrap()[0].add(added);
        until_used(&limiter, "ann", total).await;
    }
    assert!(retry_after(&send(&app, get("/")).await) > 3_600);
}

async fn a_stream_learns_that_its_quota_is_spent(fleet: Fleet) {
    let layer = fleet.layer("tokens", Quota::per_hour(1_000)).estimate(|_| 50);
    let (limiter, (app, charges)) = (layer.limiter(), keep_charges(layer));
    assert_eq!(status(&app, get("/")).await, 200);
    let charge = charges.lock().unwrap().remove(0);
    charge.add(999);
    until_used(&limiter, "ann", 999).await;
    assert!(!charge.is_exhausted());
    charge.add(1);
    wait_until_async("the charge is exhausted", async || charge.is_exhausted()).await;
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn flush_settles_what_live_streams_have_reported() {
    let server = Server::start();
    let store = strict(&server.url()).build().unwrap();
    let layer = as_ann(on(&store, "tokens", Quota::per_hour(100_000))).estimate(|_| 4_096);
    let (limiter, (app, charges)) = (layer.limiter(), keep_charges(layer));
    for _ in 0..11 {
        assert_eq!(status(&app, get("/")).await, 200);
    }
    let charges = std::mem::take(&mut *charges.lock().unwrap());
    // The last stream reports nothing, so its estimate stands.
    charges[..10].iter().for_each(|charge| charge.add(87));
    store.flush().await.unwrap();
    assert_eq!(used(&limiter, "ann").await, 870 + 4_096);
    charges[0].add(30);
    until_used(&limiter, "ann", 900 + 4_096).await;
}

#[tokio::test]
async fn a_misspelled_limit_name_is_logged_once_with_the_names_that_exist() {
    let (logs, fleet) = (Logs::capture(), Fleet::Memory(Default::default()));
    let layer = |name| fleet.layer(name, Quota::per_hour(1_000)).estimate(|_| 50);
    let handler = async |charge: Charge| {
        ["spelled-tokens", "spelled-token", "spelled-cents"]
            .map(|name| charge.of(name).settle(1))
            .len()
            .to_string()
    };
    let app = Router::new()
        .fallback(handler)
        .layer(layer("spelled-tokens").and(layer("spelled-cents").exempt(|_| true)));
    assert_eq!(statuses(&app, [get("/"), get("/")]).await, [200; 2]);
    assert_eq!(logs.count("settles nothing"), 1);
    assert_eq!(logs.count(r#"Charge::of("spelled-token")"#), 1);
    assert_eq!(logs.count(r#""spelled-cents", "spelled-tokens""#), 1);
}

/// Runs a callback at each settlement.
struct Observed(Memory, Box<dyn Fn() + Send + Sync>);

impl Backend for Observed {
    fn limits(&self) -> &[Limit] {
        self.0.limits()
    }

    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        let answer = self.0.apply(key, limits, op);
        if let Op::Settle { .. } = op {
            self.1();
        }
        answer
    }
}

fn observe_settlements(callback: impl Fn() + Send + Sync + 'static) -> Store {
    Arc::new(Observed(
        Memory::new(SlidingWindow::default(), Quota::per_hour(1_000)),
        Box::new(callback),
    ))
}

#[tokio::test]
async fn a_backend_is_called_outside_the_charges_lock() {
    let shared = Arc::<Mutex<Option<Charge>>>::default();
    let reentrant = shared.clone();
    let backend = observe_settlements(move || {
        reentrant.lock().unwrap().take().into_iter().for_each(|charge| charge.settle(9))
    });
    let layer = as_ann(backend).estimate(|_| 50);
    let (limiter, (app, charges)) = (layer.limiter(), keep_charges(layer));
    assert_eq!(status(&app, get("/")).await, 200);
    let charge = charges.lock().unwrap().remove(0);
    *shared.lock().unwrap() = Some(charge.clone());
    charge.settle(20);
    assert_eq!(used(&limiter, "ann").await, 9);
}

#[tokio::test]
async fn a_backend_that_panics_after_the_handler_fails_one_task() {
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let backend = observe_settlements(|| assert!(HAS_PANICKED.swap(true, SeqCst), "backend"));
    let handler = async |charge: Charge| {
        charge.add(1);
        assert!(HAS_PANICKED.load(SeqCst), "handler");
    };
    let app = Router::new().fallback(handler).layer(as_ann(backend).estimate(|_| 50));
    assert!(tokio::spawn(send(&app, get("/"))).await.unwrap_err().is_panic());
    assert_eq!(status(&app, get("/")).await, 200);
}
