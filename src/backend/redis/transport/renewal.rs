//! Renews the login of a live connection, since a service may close it when its token expires.
//!
//! The `credentials` callback gives no expiry time, so it is polled, and a changed login is sent as
//! `AUTH` between the calls in flight.

use std::time::Duration;

use futures_util::FutureExt;
use redis::{Pipeline, Value};
use tokio::time::Instant;

use super::{
    credentials::{self, Login},
    dial::Endpoint,
    shared::Transport,
};
use crate::util::sync::BoxFuture;

/// The first interval, and the interval after a failure. It is short because a callback may have
/// returned a cached token that was about to expire. Each success doubles it.
const MIN_INTERVAL: Duration = Duration::from_secs(5);
/// A token that the callback replaces minutes before its expiry is sent in time.
const MAX_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct LoginRenewal {
    /// The latest login that the server accepted.
    login: Login,
    /// The user for a login whose user is empty.
    url_user: Option<String>,
    interval: Duration,
    next_fetch: Instant,
    fetch: Option<BoxFuture<Result<Option<Login>, String>>>,
}

impl LoginRenewal {
    pub(super) fn new(endpoint: &Endpoint, login: Login) -> Self {
        let url_user = endpoint.info.redis_settings().username().map(String::from);
        let next_fetch = Instant::now() + MIN_INTERVAL;
        Self { login, url_user, interval: MIN_INTERVAL, next_fetch, fetch: None }
    }

    /// Starts a fetch when one is due, and returns its login once if it has changed. It registers
    /// no waker, so the caller must call it periodically.
    pub(super) fn poll_new_login(&mut self, transport: &Transport, now: Instant) -> Option<Login> {
        if self.fetch.is_none() && now >= self.next_fetch {
            self.fetch = Some(credentials::fetch(transport.credentials.as_ref()));
        }
        let result = self.fetch.as_mut()?.now_or_never()?;
        self.fetch = None;
        self.schedule_fetch(MAX_INTERVAL.min(2 * self.interval));
        match result {
            Ok(login) => login.filter(|login| *login != self.login),
            Err(cause) => {
                self.record_failure(transport, &cause);
                None
            }
        }
    }

    pub(super) fn build_auth(&self, (user, password): &Login) -> Pipeline {
        let user = if user.is_empty() { self.url_user.as_ref() } else { Some(user) };
        let mut pipeline = redis::pipe();
        pipeline.cmd("AUTH").arg(user).arg(password);
        pipeline
    }

    /// A rejected `AUTH` leaves the connection logged in as before.
    pub(super) fn record_auth_reply(&mut self, transport: &Transport, login: Login, reply: Value) {
        match reply.extract_error() {
            Ok(_) => self.login = login,
            // Only the code is logged, because an unknown command's error repeats its arguments.
            Err(error) => {
                let code = error.code().unwrap_or("an error");
                self.record_failure(transport, &format!("AUTH returned {code}"));
            }
        }
    }

    fn record_failure(&mut self, transport: &Transport, cause: &str) {
        transport.health.record_error(&format!("cannot renew the connection's login: {cause}"));
        self.schedule_fetch(MIN_INTERVAL);
    }

    fn schedule_fetch(&mut self, interval: Duration) {
        self.interval = interval;
        self.next_fetch = Instant::now() + interval;
    }
}
