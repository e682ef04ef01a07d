//! `weir serve`: answers a gateway's forward-auth calls from a policy.

mod answer;
mod gateway;

use std::{io, net::SocketAddr, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{rt::TokioIo, server::graceful::GracefulShutdown};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{
    net::TcpListener,
    signal,
    time::{sleep, timeout},
};
use tower_weir::PolicyLayer;

use answer::Answerer;
use gateway::Gateway;

/// How long a shutdown waits for calls under way, such as those that a leaky bucket delays.
const GRACE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// The policy, in YAML. It is reloaded when it changes
    policy: PathBuf,
    /// The gateway that calls it
    #[arg(long)]
    gateway: Gateway,
    /// The address to listen on. Only the gateway and your monitoring should be able to reach it
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8429")]
    listen: SocketAddr,
}

#[tokio::main]
pub async fn run(options: &Options) -> Result<String> {
    tracing_subscriber::fmt().with_writer(io::stderr).with_ansi(false).with_target(false).init();
    let metrics = start_metrics()?;
    let policy =
        PolicyLayer::builder().forward_auth(options.gateway.passes_on()).watch(&options.policy)?;
    let answerer = Arc::new(Answerer::new(options.gateway, &policy, metrics));
    let (mut stop, connections) = (pin!(stop_signal()?), GracefulShutdown::new());
    let listener = TcpListener::bind(options.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", options.listen))?;
    tracing::info!("listening on {}", listener.local_addr()?);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        let Ok((stream, peer)) =
            accepted.inspect_err(|error| tracing::error!("cannot accept: {error}"))
        else {
            // Out of descriptors, most likely. Trying again at once would only spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        _ = stream.set_nodelay(true);
        let (answerer, watcher) = (answerer.clone(), connections.watcher());
        tokio::spawn(async move {
            let answer = async |request| Ok::<_, !>(answerer.answer(request, peer.into()).await);
            let service = service_fn(answer);
            _ = watcher
                .watch(http1::Builder::new().serve_connection(TokioIo::new(stream), service))
                .await;
        });
    }
    drop(listener);
    tracing::info!("shutting down");
    _ = timeout(GRACE, connections.shutdown()).await;
    if let Some(store) = policy.store()
        && let Err(error) = store.flush().await
    {
        tracing::warn!("some refunds may not have reached Redis: {error}");
    }
    Ok(String::new())
}

fn start_metrics() -> Result<PrometheusHandle> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let handle = metrics.clone();
    // Without this, histograms grow for as long as nobody scrapes them.
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(5)).await;
            handle.run_upkeep();
        }
    });
    Ok(metrics)
}

#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use signal::unix::{SignalKind, signal};

    let (mut term, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // People send this to reload, which happens by itself. Once it has a handler it ends nothing.
    drop(signal(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal::windows::ctrl_c()?;
    Ok(async move { _ = interrupt.recv().await })
}
