//! Resolves command-line arguments to one key of one rule on the policy's Redis. It serves the
//! `weir` command, which has none of the application's code.

use std::{net::IpAddr, sync::Arc};

use http::Request;

use super::{
    assemble::Assembly,
    config::{
        Policy,
        key_expr::Term,
        schema::{File, get},
    },
    hooks::Hooks,
    matcher::Matcher,
    reload::retired::Retired,
};
use crate::{
    backend::{Backend, redis::RedisStore},
    key::{self, Key, KeyExtractor, KeyPart, OnMissing},
    limiter::rate::Limiter,
    util::error::{ConfigError, require},
};

/// A rule's limiter, and one of its keys.
#[derive(Debug)]
#[non_exhaustive]
pub struct Subject {
    /// The policy's Redis.
    pub store: RedisStore,
    /// Applies the rule's limits, or those of the plan that was named.
    pub limiter: Limiter<Arc<dyn Backend>>,
    /// The key as the rule's layer writes it.
    pub key: Key,
    /// How the arguments were parsed, such as `ip 192.0.2.7`.
    pub description: String,
    /// Whether the rule rejects nothing.
    pub is_dry_run: bool,
}

impl Subject {
    /// `words` has a value for each part of the rule's key, bare or as `PART=VALUE`. A lone
    /// `ip=ADDRESS` names a client whose requests lack the key.
    pub fn new(
        policy: &Policy,
        rule: &str,
        plan: Option<&str>,
        words: &[String],
    ) -> Result<Self, ConfigError> {
        let mut file = (*policy.0).clone();
        let names = Vec::from_iter(file.rules.iter().map(|fields| format!("{:?}", fields.name())))
            .join(", ");
        file.rules.retain(|fields| fields.name() == rule);
        require!(!file.rules.is_empty(), "no rule is named {rule:?}: the policy has {names}");
        require!(
            file.rules[0].limits.is_some(),
            "rule {rule:?} has no limits, so it keeps no usage"
        );
        require!(
            file.on_redis(&file.rules[0]),
            "rule {rule:?} counts in each instance's memory, which this command cannot reach: it needs a `store` on Redis"
        );
        let (key, description) = parse_key(&file, words)?;
        let (is_dry_run, fields) = (file.rules[0].dry_run, &mut file.rules[0]);
        if let Some(plan) = plan {
            let rates = get(&fields.plans).and_then(|plans| plans.get(plan)).cloned();
            let rates = rates.ok_or_else(|| {
                ConfigError::new(format!("rule {rule:?} has no plan named {plan:?}"))
            })?;
            fields.limits.iter_mut().for_each(|limits| limits.value = rates.clone());
            fields.burst = None;
        }
        // The remaining fields determine where and how the rule is stored.
        (fields.key, fields.cost, fields.estimate, fields.plans) = (None, None, None, None);
        (fields.concurrency, fields.breaker, file.shedding) = (None, None, None);
        let assembly =
            Assembly::new(Policy(Arc::new(file)), &Hooks::default(), None, &Retired::default())?;
        let store = assembly.fleet.clone().expect("the rule is on Redis").0;
        let limiter = assembly.by_name().find_map(|(_, layers)| layers.rate.as_ref());
        let limiter = limiter.expect("the rule has limits").1.limiter();
        Ok(Self { store, limiter, key, description, is_dry_run })
    }
}

/// The parts of one alternative of a key, each with its value.
type BoundTerms<'a> = Vec<(&'a Term, Value<'a>)>;

#[derive(Clone, Copy)]
enum Value<'a> {
    Address(IpAddr),
    Text(&'a str),
}

/// Parses `words` as a key of the file's one rule. Returns the key and its description.
fn parse_key(file: &File, words: &[String]) -> Result<(Key, String), ConfigError> {
    let expr = &file.rules[0].key();
    let v6_prefix = get(&file.client_ip).and_then(|fields| fields.ipv6_prefix).unwrap_or(64);
    if let [word] = words
        && file.rules[0].on_missing_key.0 == OnMissing::ClientIp
        && expr.can_be_missing()
        && let Some(ip) = value_for(&Term::Ip, word).and_then(|text| address(text, v6_prefix))
    {
        let mut key = Key::new();
        key.reset_to_fallback(&expr.build(|_| Ok(Arc::new(key::global())))?);
        ip.write_as(&file.client_ip()?.shape(), &mut key);
        let description = format!("ip {} without {expr}", key.reveal());
        return Ok((key, description));
    }
    // A word that names any part of the key is never a bare value.
    let is_named = |word| expr.terms().any(|term| value_for(term, word).is_some());
    let mut candidates: Vec<(usize, BoundTerms<'_>)> = Vec::new();
    for (index, terms) in expr.alternatives().iter().enumerate() {
        let mut words = words.iter();
        let bound_terms = terms.iter().map(|term| {
            let word = if *term == Term::Global { "" } else { words.next()? };
            let text = if is_named(word) { value_for(term, word)? } else { word };
            // An address range is not valid for ip, and must not fall through to another part.
            if *term != Term::Ip && !is_named(word) && word.parse::<ipnet::IpNet>().is_ok() {
                return None;
            }
            Some((
                term,
                if *term == Term::Ip {
                    Value::Address(address(text, v6_prefix)?)
                } else {
                    Value::Text(text)
                },
            ))
        });
        let bound_terms: Option<BoundTerms<'_>> = bound_terms.collect();
        candidates.extend(
            bound_terms.filter(|_| words.next().is_none()).map(|bound_terms| (index, bound_terms)),
        );
    }
    // A bare value that parses as an address is one, so prefer the alternative with the most
    // addresses.
    let addresses = |bound_terms: &BoundTerms<'_>| {
        bound_terms.iter().filter(|bound| *bound.0 == Term::Ip).count()
    };
    let max_addresses = candidates.iter().map(|(_, bound_terms)| addresses(bound_terms)).max();
    candidates.retain(|(_, bound_terms)| Some(addresses(bound_terms)) == max_addresses);
    require!(
        !candidates.is_empty(),
        "the rule counts by `{expr}`, which {words:?} does not fit: give one value for each part but global, and for ip one address, not a range"
    );
    require!(
        candidates.len() == 1,
        "the rule counts by `{expr}`, so this could be more than one key: name the part, as in {}=VALUE",
        candidates[1].1[0].0
    );
    let (chosen, bound_terms) = &candidates[0];
    let parts = bound_terms.iter().map(|&(term, value)| part(term, value, file));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    let description =
        bound_terms.iter().zip(&parts).map(|((term, _), part)| format!("{term} {}", part.reveal()));
    let description = Vec::from_iter(description).join(" and ").trim().to_owned();

    // The layer's own `and` and `or` join the parts, with the other alternatives missing.
    let skipped: usize = expr.alternatives()[..*chosen].iter().map(Vec::len).sum();
    let mut values = std::iter::repeat_n(None, skipped).chain(parts.into_iter().map(Some));
    let extractor = expr.build(|_| {
        let value = values.next().flatten();
        Ok(Arc::new(key::from_fn(move |_| value.clone())))
    })?;
    let mut key = Key::new();
    extractor
        .extract(&Request::new(()).into_parts().0, &mut key)
        .expect("one alternative is whole");
    Ok((key, description))
}

/// The value in `PART=VALUE`, if `term` is that part. A header may go by its bare name.
fn value_for<'a>(term: &Term, word: &'a str) -> Option<&'a str> {
    let (name, value) = word.split_once(": ").or(word.split_once('='))?;
    let is_header = matches!(term, Term::Header(header) if header.eq_ignore_ascii_case(name));
    (is_header || Term::parse(name).ok()? == *term).then_some(value)
}

/// Also accepts a port, brackets, or a prefix length that covers a single client.
fn address(text: &str, v6_prefix: u8) -> Option<IpAddr> {
    let (text, length) = text.trim().split_once('/').unwrap_or((text.trim(), "128"));
    let ip = key::parse_address(text.as_bytes())?;
    (length.parse::<u8>().ok()? >= if ip.is_ipv6() { v6_prefix } else { 32 }).then_some(ip)
}

fn part(term: &Term, value: Value<'_>, file: &File) -> Result<Key, ConfigError> {
    let mut key = Key::new();
    match (value, term) {
        (Value::Address(ip), _) => ip.write_as(&file.client_ip()?.shape(), &mut key),
        (Value::Text(method), Term::Method) => {
            key.push(method.to_uppercase().replace("HEAD", "GET"))
        }
        (Value::Text(path), Term::Route) => key.push(route(path, file)?),
        (Value::Text(text), Term::Header(name)) => {
            text.write_as(&key::header(name)?.shape(), &mut key)
        }
        (Value::Text(text), _) => key.push(text),
    }
    Ok(key)
}

/// A path stands for the rule's pattern that it matches. Under a wildcard or with no `paths`, only
/// the service's router knows its routes, so one that is written with braces is taken as it is.
fn route<'a>(path: &'a str, file: &'a File) -> Result<&'a str, ConfigError> {
    let Some(paths) = file.rules[0].paths.as_ref().filter(|_| !path.contains('{')) else {
        return Ok(path);
    };
    let first_of = Matcher::new(file)?.first_of(paths);
    let first =
        Request::get(path).body(()).ok().and_then(|request| first_of(&request.into_parts().0));
    let unmatched = || ConfigError::new(format!("{path:?} matches none of the rule's paths"));
    Ok(&paths[first.ok_or_else(unmatched)?].text)
}
