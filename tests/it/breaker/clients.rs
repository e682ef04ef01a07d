//! One client's failures open a circuit for that client alone.

use axum::http::request;
use futures_util::future::join_all;
use tower_weir::ClientIp;

use super::*;

const CULPRIT: u8 = 66;

fn defaults() -> Builder {
    CircuitBreaker::builder().clock(Clock::tokio())
}

fn by(client: u8, path: &str) -> request::Builder {
    from(&format!("192.0.2.{client}")).uri(path)
}

/// Sends failing requests from each of `clients` in turn. Returns how many reached the service
/// before the first refusal.
async fn fail_until_refused(app: &Router, clients: &[u8]) -> usize {
    for (sent, &client) in clients.iter().cycle().take(1_000).enumerate() {
        if status(app, by(client, "/500")).await == 503 {
            return sent;
        }
    }
    panic!("the circuit never opened");
}

async fn assert_only_the_culprit_is_refused(app: &Router) {
    let requests = [1, 2, 3, 4, CULPRIT].map(|client| by(client, "/200"));
    assert_eq!(statuses(app, requests).await, [200, 200, 200, 200, 503]);
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_requests_fail_is_refused_alone() {
    let (app, breaker) = around(defaults());
    assert_eq!(fail_until_refused(&app, &[CULPRIT]).await, 20);
    assert_eq!(breaker.state(), State::Open);
    assert_only_the_culprit_is_refused(&app).await;
    assert_eq!(breaker.state(), State::Closed);
    breaker.reset();
    assert_eq!(status(&app, by(CULPRIT, "/200")).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_requests_stall_is_refused_alone() {
    let (app, _) = around(defaults().timeout(SECOND));
    let stalled = join_all((0..100).map(|_| status(&app, by(CULPRIT, "/hang")))).await;
    assert_eq!(stalled, [504; 100]);
    assert_only_the_culprit_is_refused(&app).await;
}

#[tokio::test(start_paused = true)]
async fn successes_and_a_stray_failure_do_not_hide_the_culprit() {
    for with_successes in [false, true] {
        for stray_at in 0..25 {
            let (app, _) = around(defaults());
            for at in 0..25 {
                if at == stray_at {
                    assert_eq!(status(&app, by(1, "/500")).await, 500);
                }
                send(&app, by(CULPRIT, "/500")).await;
                if with_successes {
                    assert_eq!(status(&app, by(2, "/200")).await, 200);
                }
                advance(200 * MS).await;
            }
            assert_only_the_culprit_is_refused(&app).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_culprit_takes_and_fails_only_its_own_probes() {
    let (app, _) = around(defaults().timeout(SECOND));
    fail_until_refused(&app, &[CULPRIT]).await;
    for open_for in [5, 10, 20] {
        advance(open_for * SECOND).await;
        let probes = [(); 3].map(|()| tokio::spawn(send(&app, by(CULPRIT, "/hang"))));
        sleep(MS).await;
        assert_only_the_culprit_is_refused(&app).await;
        for probe in probes {
            assert_eq!(probe.await.unwrap().status(), 504);
        }
        assert_only_the_culprit_is_refused(&app).await;
    }
    advance(40 * SECOND).await;
    assert_eq!(statuses(&app, [CULPRIT; 5].map(|it| by(it, "/200"))).await, [200; 5]);
}

#[tokio::test(start_paused = true)]
async fn one_client_cannot_keep_it_open_after_an_outage() {
    let (app, breaker) = around(defaults());
    fail_until_refused(&app, &[1, 2, 3]).await;
    advance(5 * SECOND).await;
    assert_eq!(fail_until_refused(&app, &[CULPRIT]).await, 1);
    assert_only_the_culprit_is_refused(&app).await;
    assert_eq!(breaker.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_later_culprit_is_refused_alone_too() {
    let (app, _) = around(defaults());
    fail_until_refused(&app, &[1]).await;
    advance(35 * SECOND).await;
    fail_until_refused(&app, &[CULPRIT]).await;
    assert_only_the_culprit_is_refused(&app).await;
}

#[tokio::test(start_paused = true)]
async fn an_outage_opens_it_for_all() {
    for clients in [&[1, 2][..], &[1, 2, 3], &[1, 2, 3, 4, 5, 6, 7]] {
        let (app, breaker) = around(defaults());
        assert_eq!(fail_until_refused(&app, clients).await, 20);
        assert_eq!((status(&app, by(9, "/200")).await, breaker.state()), (503, State::Open));
        // The first failed probe is put down to its client, and the second to the service.
        advance(5 * SECOND).await;
        assert_eq!(fail_until_refused(&app, clients).await, 2);
        assert_eq!(status(&app, by(9, "/200")).await, 503);
    }
}

#[tokio::test(start_paused = true)]
async fn the_others_failures_open_it_for_all_and_their_probes_close_it() {
    for others in [&[1][..], &[1, 2, 3]] {
        let (app, breaker) = around(defaults());
        fail_until_refused(&app, &[CULPRIT]).await;
        assert_eq!(fail_until_refused(&app, others).await, 20);
        assert_eq!((status(&app, by(9, "/200")).await, breaker.state()), (503, State::Open));
        advance(5 * SECOND).await;
        assert_eq!(fail_until_refused(&app, &[CULPRIT]).await, 1);
        assert_only_the_culprit_is_refused(&app).await;
        assert_eq!(breaker.state(), State::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn each_keys_circuit_refuses_its_culprit_alone() {
    let layer = CircuitBreakerLayer::new(defaults().build().unwrap());
    let app = app(layer.per_key(key::method()));
    fail_until_refused(&app, &[CULPRIT]).await;
    assert_only_the_culprit_is_refused(&app).await;
    assert_eq!(status(&app, by(CULPRIT, "/200").method("POST")).await, 405);
}

#[tokio::test(start_paused = true)]
async fn behind_a_proxy_clients_are_told_apart_once_it_is_trusted() {
    let logs = Logs::capture();
    let via_proxy = |client, path| get(path).header("x-forwarded-for", format!("192.0.2.{client}"));
    let layer = || CircuitBreakerLayer::new(defaults().build().unwrap());
    let trusting = layer().clients(ClientIp::behind(["10.0.0.0/8"]).unwrap());
    for (app, expected) in [(app(layer()), 503), (app(trusting), 200)] {
        statuses(&app, [CULPRIT; 20].map(|client| via_proxy(client, "/500"))).await;
        let requests = [CULPRIT, 1].map(|client| via_proxy(client, "/200"));
        assert_eq!(statuses(&app, requests).await, [503, expected]);
    }
    assert_eq!(logs.count("trusted proxy"), 0);
}

#[tokio::test(start_paused = true)]
async fn with_no_peer_address_it_opens_for_all_and_logs_no_error() {
    let logs = Logs::capture();
    let (app, _) = around(defaults());
    statuses(&app, ["/500"; 20].map(Request::get)).await;
    assert_eq!(statuses(&app, [Request::get("/200"), by(1, "/200")]).await, [503; 2]);
    assert_eq!(logs.count("ERROR"), 0);
}

#[tokio::test(start_paused = true)]
async fn direct_calls_follow_the_state_that_the_handle_shows() {
    let (app, breaker) = around(defaults());
    fail_until_refused(&app, &[CULPRIT]).await;
    assert!(breaker.call(async { Ok::<_, ()>(()) }).await.is_err());
    assert_only_the_culprit_is_refused(&app).await;
    assert!(breaker.call(async { Ok::<_, ()>(()) }).await.is_ok());
}
