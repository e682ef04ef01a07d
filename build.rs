//! Writes rustdoc's copy of README.md and of each page of docs/ into `OUT_DIR`.
//!
//! The pages link to each other as a git host expects, by relative path. In the copies:
//!
//! | Target | Becomes |
//! |---|---|
//! | `docs/redis-format.md#keys` | the intra-doc link `crate::manual::redis_format#md-keys` |
//! | `docs/seam.svg` | a `data:` URL that holds the picture |
//! | any other file, such as `examples/fleet.rs` | its text, as `crate::manual::files::examples_fleet` |
//!
//! A link to a missing file is left alone, so it never fails a build. tests/it/links.rs finds those.

use std::{env, fs, io, path::PathBuf};

/// Starts the `id` that each heading is given. rustdoc's own would not do: it keeps some for
/// itself, so "Fields" gets `fields-1`.
const ANCHOR_PREFIX: &str = "md-";

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::create_dir_all(out.join("docs"))?;
    for path in ["README.md", "docs", "examples"] {
        println!("cargo::rerun-if-changed={path}");
    }

    let mut files = files_in("examples");
    for page in pages() {
        fs::write(out.join(&page), for_rustdoc(&page, &fs::read_to_string(&page)?, &mut files))?;
    }

    // A file that is Markdown may link to more files, so the list can grow on the way.
    let (mut modules, mut done) = (String::new(), 0);
    while let Some(path) = files.get(done).cloned() {
        done += 1;
        let Ok(text) = fs::read_to_string(&path) else { continue };
        println!("cargo::rerun-if-changed={path}");
        let body = match path.rsplit('.').next() {
            Some("md") => for_rustdoc(&path, &text, &mut files),
            Some("rs") => format!("`````rust\n{text}\n`````"),
            _ => format!("`````text\n{text}\n`````"),
        };
        let doc = format!("`{path}`\n\n{body}");
        modules += &format!("#[doc = {doc:?}]\npub mod {} {{}}\n", module_name(&path));
    }
    fs::write(out.join("files.rs"), modules)
}

/// README.md and docs/*.md. Every path here is from the package's root, with `/` between names.
pub fn pages() -> Vec<String> {
    let manual = files_in("docs").into_iter().filter(|path| path.ends_with(".md"));
    manual.chain(["README.md".into()]).collect()
}

fn files_in(directory: &str) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| format!("{directory}/{}", entry.file_name().display())).collect()
}

/// The page with its links rewritten. Each file that they need shown is added to `files`.
fn for_rustdoc(page: &str, text: &str, files: &mut Vec<String>) -> String {
    let (mut copy, mut anchors) = (String::new(), Vec::new());
    for (line, is_prose) in lines(text) {
        let mut copied = 0;
        if is_prose {
            for (start, target) in link_targets(line) {
                copy += &line[copied..start];
                copy += &rustdoc_target(page, target, files).unwrap_or_else(|| target.into());
                copied = start + target.len();
            }
        }
        copy += &line[copied..];
        if is_prose && let Some(anchor) = add_anchor(line, &mut anchors) {
            copy += &format!("<span id=\"{ANCHOR_PREFIX}{anchor}\"></span>");
        }
        copy.push('\n');
    }
    copy
}

fn rustdoc_target(page: &str, target: &str, files: &mut Vec<String>) -> Option<String> {
    let (path, anchor) = resolve(page, target)?;
    let text = fs::read_to_string(&path).ok()?;
    if path.ends_with(".svg") {
        let encoded: String = text.bytes().map(|byte| format!("%{byte:02X}")).collect();
        return Some(format!("data:image/svg+xml,{encoded}"));
    }
    let anchor = match anchor {
        Some(anchor) if path.ends_with(".md") => format!("#{ANCHOR_PREFIX}{anchor}"),
        _ => String::new(),
    };
    if path == "README.md" {
        return Some(format!("crate{anchor}"));
    }
    if let Some(name) = path.strip_prefix("docs/").filter(|name| name.ends_with(".md")) {
        return Some(format!("crate::manual::{}{anchor}", module_name(name)));
    }
    let module = module_name(&path);
    if !files.contains(&path) {
        files.push(path);
    }
    Some(format!("crate::manual::files::{module}{anchor}"))
}

/// `redis_format` for `redis-format.md`, and `examples_fleet` for `examples/fleet.rs`.
pub fn module_name(path: &str) -> String {
    let stem = path.trim_end_matches(".md").trim_end_matches(".rs");
    stem.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// Each line, and whether it is outside a fenced code block.
pub fn lines(text: &str) -> impl Iterator<Item = (&str, bool)> {
    let mut is_prose = true;
    text.lines().map(move |line| {
        is_prose ^= line.trim_start().starts_with("```");
        (line, is_prose)
    })
}

/// The target of each `[text](target)` or `[label]: target` in a line, after its byte offset.
pub fn link_targets(line: &str) -> Vec<(usize, &str)> {
    let is_definition = line.starts_with('[') && !line.starts_with("[^") && !line.contains("](");
    let opening = if is_definition { "]: " } else { "](" };
    let mut targets = Vec::new();
    for (at, _) in line.match_indices(opening) {
        let is_in_code = line[..at].matches('`').count() % 2 == 1;
        let start = at + opening.len();
        if !is_in_code && let Some(target) = line[start..].split([')', ' ']).next() {
            targets.push((start, target));
        }
    }
    targets
}

/// The path and the anchor that a link on `page` leads to. `None` for a URL.
pub fn resolve<'a>(page: &str, target: &'a str) -> Option<(String, Option<&'a str>)> {
    if target.contains(':') {
        return None;
    }
    let (file, anchor) = target.split_once('#').map_or((target, None), |(f, a)| (f, Some(a)));
    let mut names: Vec<_> = page.split('/').collect();
    if !file.is_empty() {
        names.pop();
        for name in file.split('/').filter(|&name| name != ".") {
            if name != ".." || names.pop().is_none() {
                names.push(name);
            }
        }
    }
    Some((names.join("/"), anchor))
}

/// If `line` is a heading, adds the anchor that a git host gives it to those of its page, and
/// returns it. A heading that comes again gets `-1`, then `-2`.
pub fn add_anchor<'a>(line: &str, anchors: &'a mut Vec<String>) -> Option<&'a String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' ')?.trim();
    let mut slug = title.to_lowercase().replace(' ', "-");
    slug.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
    let (mut anchor, mut repeats) = (slug.clone(), 0);
    while anchors.contains(&anchor) {
        repeats += 1;
        anchor = format!("{slug}-{repeats}");
    }
    anchors.push(anchor);
    anchors.last()
}
