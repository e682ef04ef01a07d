//! Runs the examples that `cargo test` has built, as a user would.

#[cfg(feature = "policy")]
mod gateway;

use std::{
    env,
    io::{BufRead, BufReader},
    net::SocketAddr,
    process::{Child, Command, Stdio},
};

use crate::support::*;

fn example(name: &str) -> Command {
    // Cargo names no path for an example. They are in the profile's folder, somewhere above this test.
    let test = env::current_exe().unwrap();
    let built = test.ancestors().map(|it| it.join("examples").join(name)).find(|it| it.is_file());
    let mut command = Command::new(built.expect(UNBUILT));
    command.env("PORT", "0").env("RUST_LOG", "off").env_remove("REDIS_URL").stdout(Stdio::piped());
    command
}

const UNBUILT: &str = "run `cargo test` with no `--test`, so that it builds the examples";

fn printed(name: &str) -> String {
    let output = example(name).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

/// An example that serves at the address in its first line.
struct Running(Child, SocketAddr);

impl Running {
    fn start(command: &mut Command) -> Self {
        let (mut child, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.split(['/', ' ']).find_map(|word| word.parse().ok());
        Self(child, address.unwrap_or_else(|| panic!("no address in {line:?}")))
    }

    async fn passes(&self, path: &str, tries: usize) -> usize {
        let mut passed = 0;
        for _ in 0..tries {
            passed += usize::from(fetch(self.1, path).await.status() != 429);
        }
        passed
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[tokio::test]
async fn the_servers_admit_what_they_say() {
    for name in ["quickstart", "hyper", "fleet"] {
        assert_eq!(Running::start(&mut example(name)).passes("/", 110).await, 100, "{name}");
    }
    let pools = Running::start(&mut example("pools"));
    assert_eq!([pools.passes("/search", 30).await, pools.passes("/checkout", 5).await], [10, 5]);
    let tenants = Running::start(&mut example("custom_key"));
    for (tenant, expected) in [("north", 3), ("south", 3), ("made-up", 3), ("another", 0)] {
        assert_eq!(tenants.passes(&format!("/{tenant}/orders"), 5).await, expected);
    }
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn two_instances_of_the_fleet_share_one_limit() {
    let redis = server::Server::start();
    let fleet = [(); 2].map(|()| Running::start(example("fleet").env("REDIS_URL", redis.url())));
    assert_eq!([fleet[0].passes("/", 60).await, fleet[1].passes("/", 60).await], [60, 40]);
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn the_fleet_is_ready_only_while_redis_answers() {
    let mut redis = server::Server::stopped("");
    let app = Running::start(example("fleet").env("REDIS_URL", redis.url()));
    assert_eq!(fetch(app.1, "/ready").await.status(), 503);
    redis.resume();
    wait_until_async("it is ready", async || fetch(app.1, "/ready").await.status() == 200).await;
    assert!(redis.keys().is_empty(), "a readiness check is not counted");
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn the_fleet_delivers_its_refunds_before_it_exits() {
    let redis = server::Server::start();
    let relay = relay::Relay::start(&redis, MS);
    let start = |url: &str| Running::start(example("fleet").env("REDIS_URL", url));
    let (mut leaving, staying) = (start(&relay.url), start(&redis.url()));
    for app in [&leaving, &staying] {
        wait_until_async("it is ready", async || fetch(app.1, "/ready").await.status() == 200)
            .await;
    }

    // The charge is held up, so its refund is still owed when the signal comes.
    relay.stall(true);
    assert_eq!(fetch(leaving.1, "/missing").await.status(), 404);
    let signal = format!("kill -TERM {}", leaving.0.id());
    assert!(Command::new("sh").args(["-c", &signal]).status().unwrap().success());
    tokio::time::sleep(500 * MS).await;
    assert!(leaving.0.try_wait().unwrap().is_none(), "it left with a refund owed");
    relay.stall(false);
    assert!(leaving.0.wait().unwrap().success());
    assert_eq!(header(&fetch(staying.1, "/").await, "x-ratelimit-remaining"), "99");
}

#[test]
fn protection_keeps_checkout_up_and_the_breaker_recovers() {
    let out = printed("overload");
    let succeeded = |label| -> u32 {
        let figure = out.split(label).nth(1).unwrap().split('%').next().unwrap();
        figure.rsplit(' ').next().unwrap().parse().unwrap()
    };
    assert!(succeeded("shedding:") >= 90 && succeeded("unprotected:") <= 70, "{out}");
    assert_eq!(succeeded("capped:"), 100, "{out}");
    assert!(!out.contains("unprotected: checkout succeeds 100%"), "{out}");
    assert!(out.contains("from the fallback") && out.ends_with("picked for you\n"), "{out}");
}

fn pauses_once(command: &mut Command) {
    let output = command.output().unwrap();
    let out = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{out}");
    let times = |prefix| -> Vec<f32> {
        out.lines()
            .filter_map(|it| it.strip_prefix(prefix)?.strip_suffix(" s")?.parse().ok())
            .collect()
    };
    let (refused, served) = (times("refused at "), times("served at "));
    // With no pause, five more would be refused each second. Five pauses in a row would take 15 s.
    assert!((2..=5).contains(&refused.len()) && served.len() == 10, "{out}");
    assert!((2.9..9.0).contains(&(served[0] - refused[0])), "{out}");
}

#[test]
fn a_vendors_retry_after_pauses_the_outbound_fleet_once() {
    pauses_once(&mut example("outbound"));
}

#[cfg(feature = "redis")]
#[test]
fn a_vendors_retry_after_pauses_the_outbound_fleet_once_on_redis() {
    let redis = server::Server::start();
    pauses_once(example("outbound").env("REDIS_URL", redis.url()));
    assert!(redis.stat("cmdstat_evalsha:calls") > 0.0);
}

async fn llm(command: &mut Command) {
    let app = Running::start(command);
    let ask = async |method, path: &str, who: &str, body: &str| {
        let request =
            http::Request::builder().method(method).uri(format!("http://{}{path}", app.1));
        call(request.header("authorization", format!("Bearer sk-{who}")), body.to_owned()).await
    };
    let complete = async |who, prompt: &str| ask("POST", "/v1/complete", who, prompt).await;
    let json = async |path, who| -> serde_json::Value {
        serde_json::from_str(&text(ask("GET", path, who, "").await).await).unwrap()
    };
    let month_reaches = async |used: u64| {
        let holds = async || json("/v1/usage", "ann").await["month"]["used"] == used;
        wait_until_async("the stream is settled", holds).await;
    };
    assert_eq!(complete("nobody", "").await.status(), 401);
    assert_eq!(ask("GET", "/admin/refused", "ann", "").await.status(), 401);

    let response = complete("ann", "hello there").await;
    for (suffix, expected) in [
        ("-requests", ["60", "59"]),
        ("-tokens", ["10000", "9900"]),
        ("-org-tokens", ["15000", "14900"]),
        ("-month", ["5000000000", "4999999900"]),
    ] {
        assert_eq!(family(&response, suffix)[..2], expected);
    }
    assert_eq!(text(response).await, "data: hello\n\ndata: there\n\n");
    month_reaches(10).await;
    text(complete("ann", &"x".repeat(12_000)).await).await;
    month_reaches(12_010).await;
    assert_eq!(json("/v1/usage", "ann").await["tokens"]["overage"], 2_010);
    assert_eq!(violated(complete("ann", "more").await).await, ["tokens"]);
    assert_eq!(complete("bob", "").await.status(), 200);

    let refused = json("/admin/refused", "admin").await;
    let key = refused[0]["key"].as_str().unwrap();
    let entry = serde_json::json!({ "limit": "tokens", "key": key, "who": "ann", "refusals": 1 });
    assert_eq!(refused, serde_json::json!([entry]));
    let admin =
        async |path: &str| ask("POST", &format!("/admin/{path}"), "admin", "").await.status();
    assert_eq!([admin("reset/typo/00").await, admin("reset/tokens/xyz").await], [404, 400]);
    assert_eq!(admin(&format!("reset/tokens/{key}")).await, 200);
    assert_eq!(json("/admin/refused", "admin").await, serde_json::json!([]));
    assert_eq!(complete("ann", "").await.status(), 200);
    assert_eq!(admin(&format!("block/requests/{key}?seconds=600")).await, 200);
    let wait: u32 = header(&complete("ann", "").await, "retry-after").parse().unwrap();
    assert!((540..=600).contains(&wait), "{wait}");
    month_reaches(12_010).await;

    // The organisation has 2,990 tokens left, so a stream of 100,000 stops early.
    let prompt = format!("{} ", "x".repeat(100)).repeat(1_000);
    let chunk_count = text(complete("bob", &prompt).await).await.matches("data: ").count() as u64;
    assert!((29..1_000).contains(&chunk_count), "{chunk_count} chunks");
    month_reaches(12_010 + 100 * chunk_count).await;
    let usage = json("/v1/usage", "bob").await;
    assert_eq!(usage["month"]["previous"], 0);
    assert_eq!(usage["tokens"].get("previous"), Some(&serde_json::Value::Null));
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn the_llm_api_delivers_its_settlements_before_it_exits() {
    let redis = server::Server::start();
    let relay = relay::Relay::start(&redis, MS);
    let start = |url: &str| Running::start(example("llm").env("REDIS_URL", url));
    let (mut exiting, observer) = (start(&relay.url), start(&redis.url()));
    let send = async |address: SocketAddr, method, path: &str, body: &'static str| {
        let request =
            http::Request::builder().method(method).uri(format!("http://{address}{path}"));
        call(request.header("authorization", "Bearer sk-ann"), body).await
    };
    for address in [exiting.1, observer.1] {
        let is_connected = async || send(address, "GET", "/v1/usage", "").await.status() == 200;
        wait_until_async("it is connected to Redis", is_connected).await;
    }

    relay.stall(true);
    text(send(exiting.1, "POST", "/v1/complete", "hello there").await).await;
    let signal = format!("kill -TERM {}", exiting.0.id());
    assert!(Command::new("sh").args(["-c", &signal]).status().unwrap().success());
    tokio::time::sleep(500 * MS).await;
    assert!(exiting.0.try_wait().unwrap().is_none(), "it exited with a settlement pending");
    relay.stall(false);
    assert!(exiting.0.wait().unwrap().success());
    let usage = text(send(observer.1, "GET", "/v1/usage", "").await).await;
    assert_eq!(serde_json::from_str::<serde_json::Value>(&usage).unwrap()["month"]["used"], 10);
}

#[tokio::test]
async fn the_llm_api_works_on_each_backend() {
    llm(&mut example("llm")).await;
    #[cfg(feature = "redis")]
    {
        let redis = server::Server::start();
        llm(example("llm").env("REDIS_URL", redis.url())).await;
        assert!(!redis.keys().is_empty());
    }
}

#[cfg(feature = "tonic")]
#[test]
fn the_grpc_client_is_pushed_back() {
    assert!(printed("tonic").contains("call 2: OK\ncall 3: ResourceExhausted"));
}

#[cfg(feature = "metrics")]
async fn saas(command: &mut Command) {
    let app = Running::start(command);
    let ask = async |method, path: &str, plan: &str, body: &'static str| {
        let request =
            http::Request::builder().method(method).uri(format!("http://{}{path}", app.1));
        call(request.header("authorization", format!("Bearer {plan}")), body).await
    };
    for (plan, limit) in [("free", "20"), ("pro", "600"), ("unlimited", "")] {
        assert_eq!(header(&ask("GET", "/export", plan, "").await, "x-ratelimit-limit"), limit);
    }
    assert_eq!(text(ask("GET", "/rate_limit", "free", "").await).await, "10 of 20\n");
    ask("POST", "/admin/reset/1", "", "").await;
    assert_eq!(text(ask("GET", "/rate_limit", "free", "").await).await, "20 of 20\n");
    for (password, expected) in [("open sesame", 200); 6]
        .into_iter()
        .chain([("guess", 401); 5])
        .chain([("open sesame", 429)])
    {
        assert_eq!(ask("POST", "/login", "", password).await.status(), expected);
    }
    assert_eq!(app.passes("/search", 25).await, 20);
    let metrics = text(fetch(app.1, "/metrics").await).await;
    let refused = |line: &&str| line.contains("\"api\"") && line.contains("rate_limited");
    assert!(metrics.lines().find(refused).unwrap().ends_with(" 5"), "{metrics}");
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn the_saas_api_works_on_each_backend() {
    saas(&mut example("saas")).await;
    #[cfg(feature = "redis")]
    {
        let redis = server::Server::start();
        saas(example("saas").env("REDIS_URL", redis.url())).await;
        assert!(!redis.keys().is_empty());
    }
}
