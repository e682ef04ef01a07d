//! A streaming reverse proxy with a policy in front, reloaded whenever its file changes.
//!
//!     cargo run --example gateway --features policy,redis -- \
//!         examples/policy.yaml 127.0.0.1:8080 http://127.0.0.1:3000
//!
//! Until the response begins, it waits 30 s for a side that has gone silent, or `TIMEOUT_SECS`.

use std::{
    error::Error,
    net::IpAddr,
    pin::{Pin, pin},
    process::ExitCode,
    task::{Context, Poll},
    time::Duration,
};

use http_body_util::{Either, Full};
use hyper::{
    HeaderMap, Request, Response, StatusCode, Uri, Version,
    body::{Body, Bytes, Frame, Incoming, SizeHint},
    header::{CONNECTION, CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING},
    server::conn::http1,
};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, sync::watch};
use tower::ServiceBuilder;
use tower_weir::{
    PolicyLayer,
    key::{self, Peer},
};

/// What authentication would put in the extensions. Until you add that, `user or ip` means `ip`.
struct User {
    id: u64,
    plan: String,
}

/// A request's body, which reports its progress so that a failure is blamed on the right side.
struct Upload {
    body: Incoming,
    progress: watch::Sender<Progress>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    WaitingForUpstream,
    WaitingForClient,
    CutOff,
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let poll = Pin::new(&mut self.body).poll_frame(cx);
        self.progress.send_replace(match poll {
            Poll::Pending => Progress::WaitingForClient,
            Poll::Ready(Some(Err(_))) => Progress::CutOff,
            Poll::Ready(_) => Progress::WaitingForUpstream,
        });
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The gateway's own answer. A breaker counts a 5xx against the upstream, so a client's fault must
/// be a 4xx.
type Failure = (StatusCode, &'static str);

const BAD_TARGET: Failure = (StatusCode::BAD_REQUEST, "The request cannot be forwarded.\n");
const CUT_OFF: Failure = (StatusCode::BAD_REQUEST, "The request's body is incomplete.\n");
const STALLED: Failure = (StatusCode::REQUEST_TIMEOUT, "The request's body stopped arriving.\n");
const UNREACHABLE: Failure = (StatusCode::BAD_GATEWAY, "The upstream cannot be reached.\n");
const SILENT: Failure = (StatusCode::GATEWAY_TIMEOUT, "The upstream did not answer in time.\n");

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let lines =
        headers.get_all(CONNECTION).iter().map(|line| String::from_utf8_lossy(line.as_ref()));
    let named = lines.collect::<Vec<_>>().join(",");
    let always = "connection,keep-alive,proxy-authenticate,proxy-authorization,proxy-connection,\
                  te,trailer,transfer-encoding,upgrade";
    named.split(',').chain(always.split(',')).for_each(|name| drop(headers.remove(name.trim())));
}

/// Turns a client's request into the one for the upstream.
fn rewrite(
    request: Request<Incoming>,
    upstream: Uri,
    peer: IpAddr,
) -> Result<Request<Incoming>, Box<dyn Error>> {
    let (mut head, body) = request.into_parts();
    let (base, path) = (upstream.path().trim_end_matches('/'), head.uri.path_and_query());
    let path = format!("{base}{}", path.ok_or("the request has no path")?);
    head.uri = hyper::http::uri::Builder::from(upstream).path_and_query(path).build()?;
    head.version = Version::HTTP_11;

    let peer = peer.to_string();
    let chain = head.headers.get_all("x-forwarded-for").iter().map(HeaderValue::as_bytes);
    let chain = chain.chain([peer.as_bytes()]).collect::<Vec<_>>().join(&b", "[..]);
    drop_hop_by_hop(&mut head.headers);
    head.headers.insert("x-forwarded-for", chain.try_into()?);
    if body.size_hint().exact().is_none() {
        // Without this header, hyper takes a GET of unknown length to have no body.
        head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        head.headers.remove(CONTENT_LENGTH);
    }
    Ok(Request::from_parts(head, body))
}

async fn forward(
    client: Client<HttpConnector, Upload>,
    upstream: Uri,
    timeout: Duration,
    peer: IpAddr,
    request: Request<Incoming>,
) -> Result<Response<Incoming>, Failure> {
    let request = rewrite(request, upstream, peer).map_err(|_| BAD_TARGET)?;
    let (sender, mut progress) = watch::channel(Progress::WaitingForUpstream);
    let mut sending = pin!(client.request(request.map(|body| Upload { body, progress: sender })));
    let result = loop {
        tokio::select! {
            result = &mut sending => break result,
            // Each piece of the upload starts the wait again, so a long upload is not cut short.
            Ok(()) = progress.changed() => {}
            () = tokio::time::sleep(timeout) => {
                let stalled = *progress.borrow() == Progress::WaitingForClient;
                return Err(if stalled { STALLED } else { SILENT });
            }
        }
    };
    let mut response = result.map_err(|error| {
        tracing::debug!(%error, "the upstream gave no response");
        if *progress.borrow() == Progress::CutOff { CUT_OFF } else { UNREACHABLE }
    })?;
    drop_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response)
}

fn explain((status, text): Failure) -> Response<Either<Incoming, Full<Bytes>>> {
    let mut response = Response::new(Either::Right(text.into()));
    *response.status_mut() = status;
    response
}

async fn run() -> Result<!, Box<dyn Error>> {
    let [policy, listen, upstream] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: gateway POLICY LISTEN_ADDR UPSTREAM_URL".into());
    };
    let upstream = upstream.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("http"));
    let upstream = upstream.ok_or("the upstream must be a URL such as http://127.0.0.1:3000")?;
    let seconds = std::env::var("TIMEOUT_SECS").unwrap_or_else(|_| "30".into());
    let timeout = seconds.parse().ok().filter(|&seconds| seconds > 0).map(Duration::from_secs);
    let timeout = timeout.ok_or("TIMEOUT_SECS must be a whole number above 0, such as 30")?;
    let policy = PolicyLayer::builder()
        .key("user", key::extension(|user: &User| user.id))
        .plan(|head| Some(&head.extensions.get::<User>()?.plan))
        .watch(policy)?;
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(Duration::from_secs(5)));
    let client = Client::builder(TokioExecutor::new()).build(connector);

    let listener = TcpListener::bind(listen).await?;
    println!("Forwarding http://{} to {upstream}", listener.local_addr()?);
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            // Out of file descriptors, most likely. Some will come free.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (client, upstream) = (client.clone(), upstream.clone());
        let service = ServiceBuilder::new()
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(Peer::from(address));
                request
            })
            .layer(policy.clone())
            .service_fn(move |request| {
                let response =
                    forward(client.clone(), upstream.clone(), timeout, address.ip(), request);
                async {
                    let response = response.await.map(|response| response.map(Either::Left));
                    Ok::<_, !>(response.unwrap_or_else(explain))
                }
            });
        let (stream, service) = (TokioIo::new(stream), TowerToHyperService::new(service));
        tokio::spawn(
            http1::Builder::new().timer(TokioTimer::new()).serve_connection(stream, service),
        );
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Err(error) = run().await;
    eprintln!("gateway: {error}");
    ExitCode::FAILURE
}
