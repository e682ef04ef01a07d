//! A replay's results, in words or as JSON.

use std::fmt::{self, Write};

use http::{HeaderName, header::HOST};
use serde_json::{Value, json};
use tower_weir::key::Key;

use super::tally::{Client, Tally};
use crate::{
    log::Summary,
    text::{self, Count, counted, share},
};

const CLIENTS_SHOWN: usize = 5;

pub(super) struct Report {
    pub(super) summary: Summary,
    pub(super) tallies: Vec<Tally>,
    /// The headers that the policy reads and the logs lack.
    pub(super) unlogged: Vec<HeaderName>,
    pub(super) whole_seconds: bool,
    pub(super) refused: u64,
}

impl Report {
    /// A key that may be a credential is shown by a number, and a few characters if it has many.
    fn client(&self, tally: &Tally, key: &Key, client: &Client) -> String {
        let name = self.summary.names.spell(key);
        if !tally.rule.key_is_secret || key.reveal().parse::<std::net::IpAddr>().is_ok() {
            return if name.is_empty() { "everyone".into() } else { text::brief(&name) };
        }
        let is_long = name.chars().rev().take_while(|&c| c != ' ').count() >= 20;
        let end = name.char_indices().nth_back(3).filter(|_| is_long);
        let hint = end.map(|(at, _)| format!(" (...{})", text::line(&name[at..])));
        format!("key {}{}", client.number, hint.unwrap_or_default())
    }

    /// What the logs could not exercise of a rule.
    fn gaps(&self, tally: &Tally) -> Vec<String> {
        let mut gaps = tally.rule.left_out.clone();
        if tally.rule.by_host && self.unlogged.contains(&HOST) {
            gaps.push("its hosts, which the log does not give: no request matches".into());
        }
        let unlogged = tally.rule.headers.iter().filter(|name| self.unlogged.contains(name));
        gaps.extend(unlogged.map(|name| format!("the header {name}, which the log does not give")));
        if self.whole_seconds && tally.rule.limits.iter().any(|limit| limit.period().as_secs() < 10)
        {
            gaps.push(
                "timing within a second, since the log has whole ones: these figures are rough"
                    .into(),
            );
        }
        if tally.clients() > 0 && tally.rule.limits.iter().any(|limit| limit.calendar().is_some()) {
            gaps.push("usage from before the log began: calendar counts start at 0".into());
        }
        if tally.keyless > 0 {
            gaps.push(format!(
                "{} logged without the key {}",
                counted(tally.keyless, "request"),
                tally.rule.key
            ));
        }
        gaps
    }

    pub(super) fn words(&self) -> Result<String, fmt::Error> {
        let mut out = String::new();
        self.summary.describe(&mut out)?;
        let refused = share(self.refused, self.summary.requests);
        writeln!(out, "The policy refuses {} ({refused}).", Count(self.refused))?;
        for tally in &self.tallies {
            self.rule(tally, &mut out)?;
        }
        Ok(text::lines(&out))
    }

    fn rule(&self, tally: &Tally, out: &mut String) -> fmt::Result {
        let Tally { rule, matched, delayed, refused, .. } = tally;
        write!(out, "\n{}", rule.name)?;
        if !rule.limits.is_empty() {
            let limits: Vec<_> = rule.limits.iter().map(|limit| format!("{limit:?}")).collect();
            write!(out, ": {} by {}", limits.join(" and "), rule.key)?;
        }
        writeln!(out, "{}", if rule.dry_run { " (dry run: not in the total)" } else { "" })?;
        write!(out, "  Matched {}", Count(*matched))?;
        if tally.clients() > 0 {
            let (clients, share) = (counted(tally.clients(), "client"), share(*refused, *matched));
            write!(
                out,
                " from {clients}, delayed {}, refused {} ({share})",
                Count(*delayed),
                Count(*refused)
            )?;
        }
        writeln!(out, ".")?;
        if tally.preempted > 0 {
            writeln!(out, "  Another rule refused {} of them first.", Count(tally.preempted))?;
        }
        for (limit, most) in tally.most_through().filter(|_| tally.clients() > 0) {
            let period = match limit.calendar() {
                Some(calendar) => format!("{calendar:?}"),
                None => text::span(limit.period()).to_string(),
            };
            writeln!(
                out,
                "  The most that a client got through in any {period}: {}.",
                Count(most)
            )?;
        }
        let hit = tally.hit();
        if !hit.is_empty() {
            writeln!(out, "  It hit {}, most of all:", counted(hit.len() as u64, "client"))?;
        }
        for (key, client) in hit.into_iter().take(CLIENTS_SHOWN) {
            let name = self.client(tally, key, client);
            writeln!(
                out,
                "    {name}: {} of {} refused",
                Count(client.refused),
                Count(client.requests)
            )?;
        }
        self.gaps(tally).iter().try_for_each(|gap| writeln!(out, "  Not exercised: {gap}."))
    }

    pub(super) fn json(&self) -> Value {
        let rule = |tally: &Tally| {
            let hit = tally.hit();
            let hit_most = hit.iter().take(CLIENTS_SHOWN).map(|(key, client)| {
                json!({"client": self.client(tally, key, client), "requests": client.requests, "refused": client.refused})
            });
            let through = tally
                .most_through()
                .map(|(limit, most)| json!({"limit": limit.to_string(), "most": most}));
            json!({
                "name": tally.rule.name, "dry_run": tally.rule.dry_run,
                "matched": tally.matched, "delayed": tally.delayed, "refused": tally.refused,
                "refused_earlier": tally.preempted,
                "refused_share": tally.refused as f64 / tally.matched.max(1) as f64,
                "clients": tally.clients(), "clients_hit": hit.len(),
                "hit_most": hit_most.collect::<Value>(),
                "most_through": through.collect::<Value>(),
                "not_exercised": self.gaps(tally),
            })
        };
        let rules: Value = self.tallies.iter().map(rule).collect();
        let mut report = json!({"refused": self.refused, "rules": rules});
        self.summary.add_to(&mut report);
        report
    }
}
