//! The task of one primary. It serves jobs until the node goes down, and then probes it until it
//! recovers. Settlements, refunds and releases stay queued meanwhile.

mod outage;
mod replies;
mod serve;
mod shards;
mod state;

use tokio::time::Instant;

pub(super) use state::{Node, Redirect, RouterMessage};

impl Node {
    /// Ends when the router drops its sender, and returns the queued jobs to the router.
    /// `waiting_since` is when its first requests began to wait.
    pub(super) async fn run(mut self, waiting_since: Instant) {
        let mut waiting_since = Some(waiting_since);
        while let Some(cause) = self.serve(waiting_since.take()).await
            && self.recover(cause).await.is_some()
        {}
        self.close_link().await;
        for job in self.queue.drain(..).chain(self.blocked_jobs.drain(..)) {
            let _ = self.router.send(RouterMessage::Reroute(job));
        }
    }
}
