//! Turns the text of an nginx `log_format` into a [`Pattern`].

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::{
    pattern::{End, Pattern, Role, Variable},
    shape::Shape,
};
use crate::log::fields::Field;

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = unquote(text.trim())?.replace("\\t", "\t");
        // A path and its query are read as one value.
        let text = ["$is_args$args", "$is_args$query_string", "?$args", "?$query_string"]
            .iter()
            .fold(text, |text, query| text.replace(&format!("$uri{query}"), "${uri}"));
        let (text, is_open) = text.strip_suffix(" ...").map_or((&*text, false), |it| (it, true));
        let (opening, pieces) = split(text)?;

        let mut variables = Vec::new();
        let (mut in_quotes, mut previous) = (has_odd_quotes(opening), "");
        for (at, &(name, separator)) in pieces.iter().enumerate() {
            let role = role(name);
            let next = pieces.get(at + 1).map(|it| it.0);
            let end = match (separator.as_bytes().first(), next) {
                (Some(b'"'), _) => End::Quote,
                (Some(b':'), _) if matches!(role, Role::Field(Field::Client, _)) => End::Port,
                (Some(_), _) => End::Separator,
                (None, None) if is_open => End::Word,
                (None, None) => End::Line,
                (None, Some("request_uri" | "uri")) => End::Path,
                (None, Some(next)) if role == Role::Ignored && self::role(next) == role => continue,
                (None, Some(next)) => {
                    bail!("nothing separates ${name} from ${next}: write the two as one variable")
                }
            };
            let is_spaced = !in_quotes && (separator.is_empty() || separator.starts_with(' '));
            let shape = match role {
                // Where its place is not certain, it is known by the address that it ends in.
                Role::Field(Field::Forwarded, _) if is_spaced || previous == "unquoted" => {
                    Shape::Chain
                }
                _ => shape(name, &role, is_spaced),
            };
            previous = name;
            let is_loose = matches!(name, "request" | "remote_user")
                || (is_spaced && matches!(role, Role::Header(_)));
            let is_loose = is_loose && !separator.is_empty();
            variables.push(Variable { role, shape, end, separator: separator.into(), is_loose });
            in_quotes ^= has_odd_quotes(separator);
        }
        let pattern = Self { text: text.into(), opening: opening.into(), variables, is_open };
        check(&pattern)?;
        Ok(pattern)
    }
}

fn check(pattern: &Pattern) -> Result<()> {
    let has = |field| pattern.has(field);
    ensure!(has(Field::Time), "it has no time: it needs $time_local, $time_iso8601 or $msec");
    ensure!(
        has(Field::Client) || has(Field::Forwarded),
        "it has no client: write $remote_addr where the client's address is"
    );
    ensure!(
        has(Field::Request)
            || (has(Field::Method) && (has(Field::Target) || has(Field::FinalPath))),
        "it has no request: it needs $request, or $request_method and $request_uri"
    );
    Ok(())
}

/// Joins the quoted strings of a directive that was pasted from nginx.conf.
fn unquote(text: &str) -> Result<String> {
    if !(text.starts_with("log_format") || text.starts_with('\'')) {
        return Ok(text.into());
    }
    let (mut format, mut chars) = (String::new(), text.chars());
    while let Some(quote) = chars.find(|c| matches!(c, '\'' | '"')) {
        loop {
            match chars.next().context("a quote is not closed")? {
                c if c == quote => break,
                '\\' if chars.as_str().starts_with(['\'', '"', '\\']) => {
                    format.extend(chars.next())
                }
                c => format.push(c),
            }
        }
    }
    Ok(format.trim().into())
}

/// The text before the first variable, then each variable's name and the text after it.
fn split(text: &str) -> Result<(&str, Vec<(&str, &str)>)> {
    let mut parts = text.split('$');
    let (opening, mut pieces) = (parts.next().unwrap_or_default(), Vec::new());
    for part in parts {
        let (name, separator) = match part.strip_prefix('{') {
            Some(braced) => braced.split_once('}').context("a ${ is not closed")?,
            None => {
                let length = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                part.split_at(length.unwrap_or(part.len()))
            }
        };
        ensure!(!name.is_empty(), "a $ has no variable's name after it");
        pieces.push((name, separator));
    }
    Ok((opening, pieces))
}

fn role(name: &str) -> Role {
    match (Field::named(name), name.strip_prefix("http_")) {
        (Some((Field::Host, rank)), _) => Role::Field(Field::Host, rank + 1),
        (Some((field, rank)), _) => Role::Field(field, rank),
        (None, Some(header)) => Role::Header(header.into()),
        (None, None) if name == "server_name" => Role::Field(Field::Host, 1),
        (None, None) => Role::Ignored,
    }
}

/// `is_spaced` says that only a space, and no quote or other mark, ends the value.
fn shape(name: &str, role: &Role, is_spaced: bool) -> Shape {
    match (role, name) {
        (Role::Field(Field::Client, _), "proxy_protocol_addr") => Shape::Word,
        (Role::Field(Field::Client, _), _) => Shape::Client,
        (Role::Field(Field::Time, _), _) => Shape::Time,
        (Role::Field(Field::Status, _), _) => Shape::Status,
        (Role::Field(Field::Host, _), _) => Shape::Host,
        (Role::Field(Field::Request | Field::Forwarded, _) | Role::Header(_), _) => Shape::Text,
        (_, "remote_ident") => Shape::Ident,
        (_, "remote_user") => Shape::User,
        (_, "unquoted") => Shape::Unquoted,
        (_, "body_bytes_sent" | "bytes_sent" | "request_length" | "request_time") => Shape::Number,
        (_, "remote_port" | "connection") => Shape::Number,
        _ if !is_spaced => Shape::Text,
        _ if name.starts_with("upstream_") => Shape::List,
        _ => Shape::Word,
    }
}

fn has_odd_quotes(text: &str) -> bool {
    text.matches('"').count() % 2 == 1
}
