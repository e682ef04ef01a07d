//! What a report must say so that its figures are not misread.

use super::Record;
use crate::text::counted;

/// Where a line left something open.
#[derive(Clone, Copy, Default)]
pub(super) struct Caveats {
    pub(super) lacks_status: bool,
    pub(super) lacks_zone: bool,
    /// It has only the path after any rewrite.
    pub(super) final_path: bool,
    /// It has no peer, so the client is the last entry of `X-Forwarded-For`.
    pub(super) lacks_peer: bool,
    /// `X-Forwarded-For` names another address than the client, and no proxy is trusted.
    pub(super) unused_chain: bool,
}

/// Numbers of requests for each of [`Caveats`], and of lines that were left out on purpose.
#[derive(Default)]
pub(super) struct Notes {
    lacks_status: u64,
    lacks_zone: u64,
    final_path: u64,
    lacks_peer: u64,
    unused_chain: u64,
    pub(super) doubles: u64,
    pub(super) other_logs: u64,
    /// Whole sentences about files.
    pub(super) files: Vec<String>,
}

impl Notes {
    pub(super) fn add(&mut self, record: &Record, count: u64) {
        let caveats = record.caveats;
        self.lacks_status += count * u64::from(caveats.lacks_status);
        self.lacks_zone += count * u64::from(caveats.lacks_zone);
        self.final_path += count * u64::from(caveats.final_path);
        self.lacks_peer += count * u64::from(caveats.lacks_peer);
        self.unused_chain += count * u64::from(caveats.unused_chain);
    }

    pub(super) fn sentences(&self) -> Vec<String> {
        let counts = [
            (
                self.unused_chain,
                "request",
                "had an address in X-Forwarded-For that was not believed. If your proxies are being \
                 counted as clients, name them in --behind for suggest, or in the policy's \
                 client_ip.trusted_proxies",
            ),
            (
                self.lacks_peer,
                "request",
                "had no peer address, so the client is the last entry of X-Forwarded-For. That is \
                 right only if your proxy appends it",
            ),
            (
                self.final_path,
                "request",
                "had only a path that may have been rewritten. In nginx, log $request or \
                 $request_uri to get the one that the client sent",
            ),
            (
                self.lacks_zone,
                "request",
                "had a time with no zone, read as UTC. Give --log-zone if the server is in another",
            ),
            (
                self.lacks_status,
                "request",
                "had no status, and matched neither count_statuses nor refund_statuses",
            ),
            (self.doubles, "request", "appeared in two formats in a row, and counted once"),
            (
                self.other_logs,
                "line",
                "of Caddy's other logs went uncounted, since its access log has each request",
            ),
        ];
        let found = counts.into_iter().filter(|it| it.0 > 0);
        let found = found.map(|(count, noun, rest)| format!("{} {rest}", counted(count, noun)));
        found.chain(self.files.iter().cloned()).collect()
    }
}
