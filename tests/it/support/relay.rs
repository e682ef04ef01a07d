//! A TCP relay in front of Redis that delays, stalls and cuts, and counts round trips. It has a
//! thread of its own, so that a test's blocked or paused runtime does not hold it up.

use std::{
    net,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{Notify, mpsc::unbounded_channel, oneshot, watch},
    time::{Instant, sleep_until},
};

use super::server::Server;

pub struct Relay {
    pub url: String,
    link: Arc<Link>,
    _stop: oneshot::Sender<()>,
}

#[derive(Default)]
struct Link {
    delay: Mutex<Duration>,
    max_idle: Mutex<Option<Duration>>,
    stalled: watch::Sender<bool>,
    severed: Notify,
    cutting: AtomicBool,
    /// Whether a command has been sent since the last reply was delivered.
    asked: AtomicBool,
    round_trips: AtomicU32,
}

impl Relay {
    /// Each reply arrives `delay` late, however many are on their way.
    pub fn start(server: &Server, delay: Duration) -> Self {
        Self::on(0, server, delay)
    }

    pub fn on(port: u16, server: &Server, delay: Duration) -> Self {
        let listener = net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let link = Arc::new(Link { delay: delay.into(), ..Link::default() });
        let (accepting, (stop, stopped)) =
            (link.clone().accept(listener, server.address()), oneshot::channel());
        thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.unwrap();
            runtime.spawn(accepting);
            let _ = runtime.block_on(stopped);
        });
        Self { url, link, _stop: stop }
    }

    pub fn delay(&self, delay: Duration) {
        *self.link.delay.lock().unwrap() = delay;
    }

    /// While this is on, nothing passes in either direction, and nothing is lost.
    pub fn stall(&self, stalled: bool) {
        self.link.stalled.send_replace(stalled);
    }

    /// While this is on, a connection is cut in place of each reply.
    pub fn cut(&self, cutting: bool) {
        self.link.cutting.store(cutting, SeqCst);
    }

    /// Closes every connection now, and loses what was on its way.
    pub fn sever(&self) {
        self.link.severed.notify_waiters();
    }

    /// As a NAT does: the client learns that its connection is gone only when it next sends.
    pub fn forget_idle_connections(&self, after: Duration) {
        *self.link.max_idle.lock().unwrap() = Some(after);
    }

    /// Commands with no reply delivered between them make one round trip. Keepalives make none.
    pub fn round_trips(&self) -> u32 {
        self.link.round_trips.load(SeqCst)
    }

    /// Like [`round_trips`](Self::round_trips), without one whose reply has not been delivered.
    pub fn completed_round_trips(&self) -> u32 {
        self.round_trips() - u32::from(self.link.asked.load(SeqCst))
    }
}

impl Link {
    async fn accept(self: Arc<Self>, listener: net::TcpListener, target: String) {
        let listener = TcpListener::from_std(listener).unwrap();
        while let Ok((client, _)) = listener.accept().await {
            if let Ok(redis) = TcpStream::connect(&target).await {
                tokio::spawn(self.clone().carry(client, redis));
            }
        }
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream, mut redis: TcpStream) {
        let _ = client.set_nodelay(true).and(redis.set_nodelay(true));
        let ((commands, to_client), (replies, to_redis)) = (client.split(), redis.split());
        tokio::select! {
            biased;
            () = self.severed.notified() => {}
            () = self.pass_commands(commands, to_redis) => {}
            () = self.pass_replies(replies, to_client) => {}
        }
    }

    async fn flowing(&self) {
        self.stalled.subscribe().wait_for(|stalled| !stalled).await.unwrap();
    }

    async fn pass_commands(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) {
        let (mut buffer, mut last) = (vec![0; 1 << 16], Instant::now());
        while let Ok(len @ 1..) = from.read(&mut buffer).await {
            if self.max_idle.lock().unwrap().is_some_and(|max| last.elapsed() > max) {
                break;
            }
            last = Instant::now();
            self.flowing().await;
            let bytes = &buffer[..len];
            if bytes != b"*1\r\n$4\r\nPING\r\n" && !self.asked.swap(true, SeqCst) {
                self.round_trips.fetch_add(1, SeqCst);
            }
            if to.write_all(bytes).await.is_err() {
                break;
            }
        }
    }

    async fn pass_replies(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) {
        let (sender, mut on_their_way) = unbounded_channel();
        let reading = async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(len @ 1..) = from.read(&mut buffer).await {
                let due = Instant::now() + *self.delay.lock().unwrap();
                let _ = sender.send((due, buffer[..len].to_vec()));
            }
        };
        let delivering = async {
            while let Some((due, bytes)) = on_their_way.recv().await {
                sleep_until(due).await;
                self.flowing().await;
                self.asked.store(false, SeqCst);
                if self.cutting.load(SeqCst) || to.write_all(&bytes).await.is_err() {
                    break;
                }
            }
        };
        // What Redis sent before it closed the connection is still delivered.
        tokio::select! {
            () = async { reading.await; std::future::pending().await } => {}
            () = delivering => {}
        }
    }
}
