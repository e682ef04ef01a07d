//! Costs that a handler learns as it goes.

use axum::Extension;
use http_body_util::BodyExt;
use tower_weir::Charge;

use super::*;

on_each_backend!(
    a_hang_up_pays_for_what_it_got,
    a_stream_is_charged_before_it_ends,
    unlike_limits_are_settled_apart,
);

/// The LLM example, and another instance's view of each limit that counts tokens.
fn llm_api(fleet: &Fleet) -> (Router, [(Limiter<Store>, &'static str); 3]) {
    let views = RefCell::new(HashMap::new());
    let app = llm::app(|name, quota| {
        views.borrow_mut().insert(name.to_owned(), fleet.limiter(name, quota).name(name));
        fleet.backend(name, quota)
    });
    let limits = [("tokens", "ann"), ("org-tokens", "acme"), ("month", "acme")];
    (app.unwrap(), limits.map(|(name, key)| (views.borrow()[name].clone(), key)))
}

async fn a_hang_up_pays_for_what_it_got(fleet: Fleet) {
    let (app, views) = llm_api(&fleet);
    // The second client leaves before it has used its estimate of 100.
    for (tokens, total) in [(100, 4_000), (1, 4_040)] {
        let mut body = complete(&app, 50, tokens).await.into_body();
        for _ in 0..40 {
            body.frame().await.unwrap().unwrap();
        }
        drop(body);
        for (limiter, key) in &views {
            until_used(limiter, key, total).await;
        }
    }
}

async fn a_stream_is_charged_before_it_ends(fleet: Fleet) {
    let (app, views) = llm_api(&fleet);
    let mut body = complete(&app, 5, 1_000).await.into_body();
    body.frame().await.unwrap().unwrap();
    tokio::time::sleep(1_100 * MS).await;
    body.frame().await.unwrap().unwrap();
    for (limiter, key) in &views {
        until_used(limiter, key, 2_000).await;
    }
}

async fn unlike_limits_are_settled_apart(fleet: Fleet) {
    let tokens = fleet.layer("tokens", Quota::per_hour(10_000)).estimate(|_| 100);
    let cents = fleet.layer("cents", Quota::per_hour(1_000)).estimate(|_| 10);
    let images = fleet.layer("images", Quota::per_hour(50)).estimate(|_| 2);
    let expected = [(tokens.limiter(), 700), (cents.limiter(), 3), (images.limiter(), 2)];
    let handler = async |Extension(charge): Extension<Charge>| {
        charge.of("tokens").settle(700);
        charge.of("cents").add(1);
        charge.of("cents").add(2);
        charge.of("no such limit").settle(40);
    };
    let app = Router::new().fallback(handler).layer(tokens.and(cents).and(images));
    assert_eq!(status(&app, get("/")).await, 200);
    for (limiter, total) in expected {
        until_used(&limiter, "ann", total).await;
    }
}

#[tokio::test]
async fn a_request_that_never_reaches_its_handler_can_be_refunded() {
    use axum::{Router, routing::post};

    let layer = limit(tower_weir::ClientIp::peer(), 1_000).estimate(|_| 200);
    let limiter = layer.limiter();
    let handler = post(async |charge: tower_weir::Charge| charge.settle(30));
    let layer = layer.count_if(|response| !response.status.is_client_error());
    let app = Router::new().route("/", handler.layer(layer));
    assert_eq!(statuses(&app, [get("/"), get("/").method("POST")]).await, [405, 200]);
    assert_eq!(limiter.usage("10.0.0.1").now().unwrap()[0].used, 30);
}

#[test]
fn a_partial_refund_pays_off_only_that_much_debt() {
    use tower_weir::{Limiter, Memory, Quota, SlidingLog};

    let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_hour(100)));
    let [small, large] = [10, 10].map(|cost| limiter.try_acquire("ann", cost).now().unwrap());
    _ = (limiter.settle(large, 490).now(), limiter.settle(small, 4).now());
    assert_eq!(limiter.usage("ann").now().unwrap()[0].used, 494);
}
