//! A `credentials` callback that is slow is no outage, and one that hangs is tried again. A live
//! connection renews its login.

use std::future::pending;

use super::*;

/// Each fetch takes `delay`. The default user takes any password.
fn fetching(url: &str, delay: Duration) -> RedisStore {
    let fetch = move || async move {
        sleep(delay).await;
        Ok::<_, String>(("default".to_owned(), "token".to_owned()))
    };
    strict(url).timeout(TIMEOUT).credentials(fetch).build().unwrap()
}

/// Asks until Redis answers. No request may wait much over [`TIMEOUT`], or see an outage.
async fn connects_without_an_outage(store: &RedisStore) {
    let limiter = log(store, total(9));
    wait_until_async("Redis answers", async || {
        let start = Instant::now();
        let decision = limiter.peek("ann").await;
        assert!(start.elapsed() < TIMEOUT + SECOND, "waited {:?}", start.elapsed());
        std::assert_matches!(store.health(), Health::Unknown | Health::Up);
        !decision.is_fallback()
    })
    .await;
}

#[tokio::test]
async fn a_slow_fetch_leads_to_a_connection_and_delivers_what_is_owed() {
    let server = Server::start();
    let store = fetching(&server.url(), 2 * TIMEOUT);
    connects_without_an_outage(&store).await;
    let limiter = log(&store, total(9));
    let receipt = limiter.try_acquire("ann", 5).await.unwrap();

    server.run("CLIENT KILL TYPE normal");
    wait_until_async("it is cut", async || limiter.peek("ann").await.is_fallback()).await;
    let _ = limiter.settle(receipt, 2).await;
    connects_without_an_outage(&store).await;
    store.flush().await.unwrap();
    assert_eq!(remaining(&limiter, "ann").await, 7);
}

/// A cluster takes one fetch to find its nodes, and another to connect to each.
#[cfg(feature = "redis-cluster")]
#[tokio::test]
async fn a_slow_fetch_leads_to_a_connection_to_a_cluster() {
    let cluster = server::Cluster::start();
    let stores = [TIMEOUT * 9 / 10, 2 * TIMEOUT].map(|delay| fetching(&cluster.url(), delay));
    join_all(stores.iter().map(connects_without_an_outage)).await;
}

#[tokio::test]
async fn a_silent_redis_is_still_an_outage_after_a_slow_fetch() {
    let server = Server::start();
    server.signal("STOP");
    let cause = until_down(&fetching(&server.url(), TIMEOUT + SECOND)).await;
    assert!(cause.contains("no reply"), "{cause}");
}

#[tokio::test]
async fn a_fetch_that_hangs_is_dropped_and_tried_again() {
    let (server, calls) = (Server::start(), AtomicU32::new(0));
    let store = lenient(&server.url()).credentials(move || {
        let hangs = calls.fetch_add(1, SeqCst) == 0;
        async move {
            if hangs {
                pending::<()>().await;
            }
            Ok::<_, String>(("default".to_owned(), "token".to_owned()))
        }
    });
    let store = store.build().unwrap();
    let error = store.ping().await.unwrap_err().to_string();
    assert!(error.contains("credentials"), "{error}");
    until_up(&store).await;
}

/// A store whose callback returns the user `app{generation}`, or fails while `generation` is 0.
fn build_rotating_store(server: &Server, generation: &Arc<AtomicU32>) -> RedisStore {
    let generation = generation.clone();
    let fetch = move || {
        std::future::ready(match generation.load(SeqCst) {
            0 => Err("the issuer is unreachable"),
            number => Ok((format!("app{number}"), "SECRET-TOKEN".to_owned())),
        })
    };
    strict(&server.url()).credentials(fetch).build().unwrap()
}

fn add_user(server: &Server, name: &str) {
    server.run(&format!("ACL SETUSER {name} on >SECRET-TOKEN {}", access::ACL));
}

fn is_logged_in(server: &Server, user: &str) -> bool {
    server.query::<String>("CLIENT LIST").contains(&format!("user={user} "))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_login_is_renewed_under_load_with_nothing_lost() {
    let (server, generation) = (Server::start(), Arc::new(AtomicU32::new(1)));
    add_user(&server, "app1");
    add_user(&server, "app2");
    let store = build_rotating_store(&server, &generation);
    let (limiter, stop) = (log(&store, total(1_000_000)), Arc::new(AtomicBool::new(false)));
    let mut clients = JoinSet::new();
    for (limiter, stop) in [(); 4].map(|()| (limiter.clone(), stop.clone())) {
        clients.spawn(async move {
            let mut request_count = 0;
            while !stop.load(SeqCst) {
                let receipt = limiter.try_acquire("ann", 1).await.unwrap();
                drop(limiter.settle(receipt, 2));
                request_count += 1;
                sleep(2 * MS).await;
            }
            request_count
        });
    }
    until_up(&store).await;

    generation.store(2, SeqCst);
    wait_until_async("the login is renewed", async || is_logged_in(&server, "app2")).await;
    // The first token expires.
    assert_eq!(server.query::<u32>("CLIENT KILL USER app1"), 0);
    sleep(100 * MS).await;
    stop.store(true, SeqCst);
    let request_count: u32 = clients.join_all().await.iter().sum();
    store.flush().await.unwrap();
    let usage = 1_000_000 - remaining(&limiter, "ann").await;
    assert_eq!((usage, store.lost()), (2 * request_count, 0));
}

#[tokio::test]
async fn a_failed_renewal_keeps_the_connection_and_is_retried() {
    let logs = Logs::capture();
    let run_case = async |failing_generation: u32, cause: &str| {
        let (server, generation) = (Server::start(), Arc::new(AtomicU32::new(1)));
        add_user(&server, "app1");
        let store = build_rotating_store(&server, &generation);
        until_up(&store).await;
        generation.store(failing_generation, SeqCst);
        wait_until_async(cause, async || logs.anywhere(cause)).await;
        assert_eq!(passes(&log(&store, total(1)), "ann", 2).await, 1);

        add_user(&server, "app2");
        generation.store(2, SeqCst);
        wait_until_async("the login is renewed", async || is_logged_in(&server, "app2")).await;
    };
    tokio::join!(run_case(0, "the issuer is unreachable"), run_case(2, "AUTH returned WRONGPASS"));
    assert!(!logs.anywhere("SECRET-TOKEN"));
}
