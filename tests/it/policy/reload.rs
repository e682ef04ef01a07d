use std::fs;

use futures_util::StreamExt;
use tower_weir::breaker::State;

use super::*;

fn allowing(count: u32) -> String {
    format!("rules: [{{name: a, limits: {count}/day}}]")
}

#[tokio::test]
async fn rules_keep_their_counts_permits_and_breakers_by_name() {
    let policy = |name: &str, count: u32| {
        format!(
            "rules:
              - {{name: {name}-rate, paths: /rate, limits: {count}/min}}
              - {{name: {name}-cap, paths: /cap, concurrency: {{max: {count}}}}}
              - {{name: {name}-fuse, paths: '/status/{{n}}', breaker: {{min_calls: {count}}}}}"
        )
    };
    let layer = layer(&policy("a", 1));
    let app = app(&layer);
    let _first = [
        send(&app, get("/rate")).await,
        send(&app, get("/cap")).await,
        send(&app, get("/status/500")).await,
    ];
    layer.reload(policy("a", 2).parse().unwrap()).unwrap();
    let second = [send(&app, get("/rate")).await, send(&app, get("/cap")).await];
    assert!(second.iter().all(|response| response.status() == 200));
    let all = || ["/rate", "/cap", "/status/200"].map(get);
    assert_eq!(statuses(&app, all()).await, [429, 429, 503]);

    assert!(layer.reload("rules: [{name: a, key: nobody, limits: 9/s}]".parse().unwrap()).is_err());
    assert_eq!(layer.breaker("a-fuse").unwrap().state(), State::Open);
    layer.reload(policy("b", 1).parse().unwrap()).unwrap();
    assert_eq!(statuses(&app, all()).await, [200; 3]);
}

#[tokio::test]
async fn a_new_cap_on_keys_applies_to_the_old_table() {
    use tower_weir::Backend;
    let policy =
        |max: u32| format!("rules: [{{name: a, key: 'query:k', limits: 2/day, max_keys: {max}}}]");
    let layer = layer(&policy(10));
    let app = app(&layer);
    assert_eq!(statuses(&app, ["/?k=heavy"; 2].map(get)).await, [200; 2]);
    for max in [50, 5] {
        layer.reload(policy(max).parse().unwrap()).unwrap();
        for key in 0..200 {
            send(&app, get(&format!("/?k={max}-{key}"))).await;
        }
        assert_eq!(layer.limiter("a").unwrap().backend().stats().keys, max as usize);
        assert_eq!(status(&app, get("/?k=heavy")).await, 429);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn reloads_under_load_lose_no_request_and_no_count() {
    let layer = layer(&allowing(2_000));
    let app = app(&layer);
    let clients = (0..4).map(|_| {
        let app = app.clone();
        let requests = futures_util::stream::iter(0..1_000).then(move |_| send(&app, get("/")));
        tokio::spawn(requests.map(|response| response.status()).collect::<Vec<_>>())
    });
    let clients: Vec<_> = clients.collect();
    while clients.iter().any(|client| !client.is_finished()) {
        for other in ["[{name: b, concurrency: {max: 9}}, {", "[{"] {
            layer.reload(allowing(2_000).replace("[{", other).parse().unwrap()).unwrap();
        }
    }
    let all: Vec<_> = futures_util::future::join_all(clients)
        .await
        .into_iter()
        .flat_map(Result::unwrap)
        .collect();
    assert_eq!([200, 429].map(|status| all.iter().filter(|&&it| it == status).count()), [2_000; 2]);
}

#[cfg(unix)]
#[tokio::test]
async fn a_watched_file_is_followed_however_it_is_replaced() {
    let (logs, dir) = (Logs::capture(), tempfile::tempdir().unwrap());
    let (path, scratch) = (dir.path().join("policy.yaml"), dir.path().join("scratch"));
    fs::write(&path, allowing(1_001)).unwrap();
    let app = app(&PolicyLayer::builder().watch(&path).unwrap());
    let shows = async |limit| header(&send(&app, get("/")).await, "x-ratelimit-limit") == limit;

    fs::write(&scratch, allowing(1_002)).unwrap();
    fs::rename(&scratch, &path).unwrap();
    assert!(shows("1001").await, "it has not stood still yet");
    wait_until_async("an editor's rename is seen", async || shows("1002").await).await;

    for (broken, cause) in [("", "the policy is empty"), ("rules: [{nam: a}]", "`nam`")] {
        fs::write(&path, broken).unwrap();
        wait_until_async("the cause is logged", async || logs.anywhere(cause)).await;
        assert!(shows("1002").await);
    }

    fs::write(dir.path().join("v3"), allowing(1_003)).unwrap();
    std::os::unix::fs::symlink("v3", &scratch).unwrap();
    fs::rename(&scratch, &path).unwrap();
    wait_until_async("a swapped link is seen", async || shows("1003").await).await;
}
