use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{Cmd, FromRedisValue, aio::MultiplexedConnection};
use tokio::time::{sleep, timeout};

use crate::backend::redis::transport::{
    credentials::Login,
    dial::{CONNECT_TIMEOUT, Endpoint},
};

/// The delay before the query is also sent to the next server.
const HEDGE_DELAY: Duration = Duration::from_millis(40);

/// The first successful reply to `command` from any of `servers`, even if some are hung.
pub(super) async fn query_any<'a, T: FromRedisValue>(
    servers: &'a [Endpoint],
    login: Option<&Login>,
    command: &Cmd,
) -> Result<(T, &'a Endpoint, MultiplexedConnection), String> {
    let query = |(server, index): (&'a Endpoint, u32)| async move {
        if index > 0 {
            sleep(index * HEDGE_DELAY).await;
        }
        let mut connection = server.dial(login).await?;
        match timeout(CONNECT_TIMEOUT, command.query_async(&mut connection)).await {
            Ok(reply) => Ok((reply.map_err(|error| error.to_string())?, server, connection)),
            Err(_) => Err(format!("no reply from {}", server.address())),
        }
    };
    let mut queries: FuturesUnordered<_> = servers.iter().zip(0..).map(query).collect();
    let mut reply = Err(String::from("there is no server to ask"));
    while reply.is_err()
        && let Some(next) = queries.next().await
    {
        reply = next;
    }
    reply
}
