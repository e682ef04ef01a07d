//! One plugin's settings. Each is taken as it is converted, so that whatever is left can be named.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::import::{draft::Store, notes::Notes};

pub(super) struct Settings<'a> {
    label: &'a str,
    /// `redis.host` is here as `redis_host`, its older spelling.
    left: BTreeMap<String, Value>,
    notes: &'a mut Notes,
}

impl<'a> Settings<'a> {
    pub(super) fn new(label: &'a str, given: &Map<String, Value>, notes: &'a mut Notes) -> Self {
        let mut left = BTreeMap::new();
        for (name, value) in given {
            match value {
                Value::Null => {}
                Value::Object(inner) => {
                    let inner = inner.iter().filter(|it| !it.1.is_null());
                    left.extend(
                        inner.map(|(field, value)| (format!("{name}_{field}"), value.clone())),
                    );
                }
                _ => _ = left.insert(name.clone(), value.clone()),
            }
        }
        Self { label, left, notes }
    }

    /// The settings of one item of a list, such as APISIX's `rules`.
    pub(super) fn within(&mut self, item: &Value) -> Settings<'_> {
        Settings::new(self.label, item.as_object().unwrap_or(&Map::new()), self.notes)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    pub(super) fn list(&mut self, name: &str) -> Result<Vec<Value>> {
        let list = self.left.remove(name).map(serde_json::from_value).transpose();
        Ok(list.ok().with_context(|| format!("{name} must be a list"))?.unwrap_or_default())
    }

    /// A number or a switch may be in quotes.
    pub(super) fn take<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.left.remove(name) else { return Ok(None) };
        let text = match (value.as_str(), value.as_f64()) {
            (Some(text), _) => text.into(),
            (_, Some(number)) => number.to_string(),
            _ => value.to_string(),
        };
        let expected = match std::any::type_name::<T>() {
            "bool" => "true or false",
            "f64" => "a number",
            _ => "a whole number in range",
        };
        text.parse()
            .ok()
            .map(Some)
            .with_context(|| format!("{name} is {value}: it must be {expected}"))
    }

    pub(super) fn need<T: FromStr>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.with_context(|| format!("{name} is missing"))
    }

    pub(super) fn note(&mut self, text: &str) {
        self.notes.add(self.label, text);
    }

    /// The Redis that the settings name, if `topology` is `redis`, `redis-cluster` or
    /// `redis-sentinel`.
    pub(super) fn store(
        &mut self,
        topology: &str,
        timeout_ms: u32,
        fails_open: bool,
    ) -> Result<Store> {
        let (hosts, path, tls) = match topology {
            "redis-cluster" => {
                let nodes = self.list("redis_cluster_nodes")?;
                self.take::<String>("redis_cluster_name")?;
                (
                    nodes.iter().filter_map(Value::as_str).map(String::from).collect(),
                    String::new(),
                    "redis_cluster_ssl",
                )
            }
            "redis-sentinel" => {
                let node = |it: &Value| {
                    format!("{}:{}", it["host"].as_str().unwrap_or_default(), it["port"])
                };
                let nodes = self.list("redis_sentinels")?.iter().map(node).collect();
                (nodes, format!("/{}", self.need::<String>("redis_master_name")?), "redis_ssl")
            }
            _ => {
                let host = self.take::<String>("redis_host")?.unwrap_or_else(|| {
                    self.note("no Redis host is given, so 127.0.0.1 is assumed");
                    "127.0.0.1".into()
                });
                let host = if host.parse::<std::net::Ipv6Addr>().is_ok() {
                    format!("[{host}]")
                } else {
                    host
                };
                (
                    vec![format!("{host}:{}", self.take::<u16>("redis_port")?.unwrap_or(6379))],
                    String::new(),
                    "redis_ssl",
                )
            }
        };
        let scheme = topology
            .replace('-', "+")
            .replace("redis", if self.take(tls)? == Some(true) { "rediss" } else { "redis" });
        let database =
            self.take::<u32>("redis_database")?.filter(|&db| db > 0).map(|db| format!("/{db}"));
        let place = format!("{}{path}{}", hosts.join(","), database.unwrap_or_default());
        let user = self.take::<String>("redis_username")?.unwrap_or_default();
        let has_password = self.left.remove("redis_password").is_some_and(|it| it != "");
        // A placeholder, a vault reference or a login is no host, and may be a secret.
        let is_plain =
            hosts.concat().chars().all(|c| c.is_ascii_alphanumeric() || "-._:[]".contains(c));
        if !is_plain {
            self.note("the Redis host is not a plain name: set REDIS_URL to the server's URL");
        } else if has_password {
            self.note(&format!("the password stays out of the file: set REDIS_URL to {scheme}://{user}:PASSWORD@{place}"));
        }
        if !fails_open {
            self.note("while Redis fails the answer is 503, where the gateway's is 500");
        }
        let timeout_ms = self.take("redis_timeout")?.unwrap_or(timeout_ms);
        Ok(Store {
            url: format!("{scheme}://{place}"),
            from_env: has_password || !is_plain,
            timeout_ms,
            fails_open,
        })
    }

    /// Values are not shown, since one may be a secret.
    pub(super) fn name_the_rest(mut self) {
        if !self.left.is_empty() {
            let names: Vec<_> = self.left.keys().map(String::as_str).collect();
            self.note(&format!("left out, as unused or with no counterpart: {}", names.join(", ")));
        }
    }
}
