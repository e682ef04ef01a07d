//! Passwords, ACLs, TLS and URLs.

use super::*;

/// The rule that docs/redis.md gives.
pub const ACL: &str = "~weir:* +evalsha +eval +time +mget +set +del +pttl +pexpire +getrange +setrange +strlen \
                   +zadd +zrem +zcount +zscore +zremrangebyscore +ping";

#[tokio::test]
async fn a_wrong_password_is_an_outage_and_is_never_shown() {
    let (logs, server) = (Logs::capture(), Server::start());
    server.run(&format!("ACL SETUSER app on >old {ACL}"));
    let builder = strict(&format!("redis://app:MARKER%40@{}", server.address()));
    let mut shown = format!("{builder:?}");
    let store = builder.build().unwrap();
    let cause = until_down(&store).await;
    assert!(cause.contains("password"), "{cause}");
    shown += &format!("{store:?} {:?}", log(&store, total(1)).backend());

    server.run("ACL SETUSER app >MARKER@");
    until_up(&store).await;
    for limiter in each_algorithm(&store, total(1)) {
        assert_eq!(passes(&limiter, "ann", 2).await, 1);
    }
    let cap = tower_weir::InFlightLimitLayer::new(1).redis(&store, "a").unwrap();
    assert_eq!(status(&open().layer(cap), get("/")).await, 200);
    assert!(include_str!("../../../docs/redis.md").contains(ACL));

    for url in [
        "app:MARKER@host",
        "redis://a:MARKER@host:x",
        "http://a:MARKER@host",
        "redis://a:MARKER/x@h",
    ] {
        shown += &RedisStore::new(url).unwrap_err().to_string();
    }
    assert!(!shown.contains("MARKER") && !logs.anywhere("MARKER"), "{shown}");
}

#[tokio::test]
async fn an_application_can_hand_in_its_own_client_and_a_secret() {
    let server = Server::start();
    for secret in ["one", "two"] {
        let store = RedisStore::builder(::redis::Client::open(server.url()).unwrap());
        let store = store.secret(secret).timeout(20 * SECOND).build().unwrap();
        assert_eq!(passes(&log(&store, total(1)), "ann", 2).await, 1);
    }
    assert_eq!(server.keys().len(), 2);
}

#[tokio::test]
async fn a_command_that_the_acl_lacks_is_an_outage_that_names_it() {
    for command in ["getrange", "set", "time"] {
        let server = Server::start();
        server.run(&format!("ACL SETUSER app on >secret {ACL} -{command}"));
        let store = strict(&format!("redis://app:secret@{}", server.address())).build().unwrap();
        let (limiter, mut admitted) = (log(&store, total(2)), 0);
        for _ in 0..8 {
            admitted += passes(&limiter, "ann", 1).await;
        }
        assert!(admitted <= 2, "{admitted} passed without {command}");
        let names_it = |cause: &str| cause.to_lowercase().contains(command);
        wait_until_async(&format!("an outage names {command}"), async || {
            assert!(passes(&limiter, "ann", 1).await + admitted <= 2);
            matches!(store.health(), Health::Down { cause } if names_it(&cause))
        })
        .await;
    }
}

#[tokio::test]
async fn each_new_connection_asks_for_fresh_credentials() {
    let server = Server::start();
    server.run(&format!("ACL SETUSER app on >token1 {ACL}"));
    let (mut admin, token) = (server.connect(), Arc::new(AtomicU32::new(1)));
    let mut run = |line: &str| {
        ::redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>()).exec(&mut admin).unwrap();
    };
    run("ACL SETUSER default resetpass >admin");
    let issued = token.clone();
    let store = strict(&server.url()).credentials(move || {
        let token = issued.load(SeqCst);
        async move {
            match token {
                0 => Err(std::io::Error::other("the issuer is away")),
                _ => Ok(("app".to_owned(), format!("token{token}"))),
            }
        }
    });
    let store = store.build().unwrap();
    let limiter = log(&store, total(9));
    assert_eq!(passes(&limiter, "ann", 1).await, 1);

    token.store(0, SeqCst);
    run("ACL SETUSER app resetpass >token2");
    run("CLIENT KILL USER app");
    let says_why = |health| matches!(health, Health::Down { cause } if cause.contains("is away"));
    until_down(&store).await;
    wait_until_async("the issuer's error shows", async || says_why(store.health())).await;

    token.store(2, SeqCst);
    until_up(&store).await;
    assert_eq!((passes(&limiter, "ann", 1).await, remaining(&limiter, "ann").await), (1, 7));
}
