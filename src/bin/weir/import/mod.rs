//! `weir import`: a gateway's rate-limit settings as a policy.
//!
//! [`read`] finds the routes and plugins, [`convert`] turns each plugin's settings into rules,
//! [`scope`] works out which requests they reach, and [`draft`] prints them. Each step acts only on
//! what it recognises, and names the rest in [`notes`].

mod convert;
mod draft;
mod layout;
mod notes;
mod path;
mod precedence;
mod read;
mod route;
mod scope;

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tower_weir::Policy;

use draft::Draft;

const MAX_BYTES: u64 = 8 << 20;

pub fn run(path: &Path) -> Result<String> {
    let draft = parse(path).and_then(|documents| draft(&documents));
    let draft = draft.with_context(|| path.display().to_string())?;
    let yaml = draft.yaml();
    yaml.parse::<Policy>().with_context(|| format!("{} makes no valid policy", path.display()))?;
    draft.notes.lines().for_each(|note| eprintln!("note: {note}"));
    Ok(yaml)
}

fn parse(path: &Path) -> Result<Vec<Value>> {
    let mut bytes = Vec::new();
    let file: Box<dyn Read> = if path.as_os_str() == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 8 MiB: split it");
    // A quoted line could hold a password.
    let options = serde_saphyr::options! { with_snippet: false };
    let mut bytes = bytes.as_slice();
    let documents = serde_saphyr::read_with_options(&mut bytes, options).collect::<Result<_, _>>();
    documents
        .map_err(|error| anyhow!(error.render_with_formatter(&serde_saphyr::UserMessageFormatter)))
}

fn draft(documents: &[Value]) -> Result<Draft> {
    let mut layout = read::layout(documents);
    let mut draft = Draft::default();
    draft.notes = std::mem::take(&mut layout.notes);
    for (plugin, scopes) in scope::resolve(&layout, &mut draft.notes) {
        draft.notes.extend(&plugin.notes);
        for scope in &scopes {
            plugin.rules.iter().for_each(|rule| draft.add(&plugin.label, scope, rule));
        }
    }
    let notes: String = draft.notes.lines().map(|note| format!("\n  {note}")).collect();
    ensure!(
        !draft.is_empty(),
        "there is no rate-limiting, limit-req, limit-count or limit-conn plugin that can be converted{notes}"
    );
    draft.notes.add(
        "client addresses",
        "the socket's peer is assumed: behind a load balancer, add client_ip.trusted_proxies",
    );
    Ok(draft)
}
