//! The links of README.md and docs/*.md, read as build.rs reads them.

use std::fs;

#[expect(dead_code, reason = "only cargo calls its `main`")]
#[path = "../../build.rs"]
mod build;

/// Why a link on `page` leads nowhere, if it does.
fn fault(page: &str, target: &str) -> Option<&'static str> {
    let (path, anchor) = build::resolve(page, target)?;
    let Ok(text) = fs::read_to_string(&path) else { return Some("no such text file") };
    if !is_packaged(&path) {
        return Some("not in the package, so rustdoc cannot show it");
    }
    let mut anchors = Vec::new();
    for (line, _) in build::lines(&text).filter(|&(_, is_prose)| is_prose) {
        build::add_anchor(line, &mut anchors);
    }
    let anchor = anchor.filter(|_| path.ends_with(".md"))?;
    (!anchors.iter().any(|it| it == anchor)).then_some("no such heading")
}

/// Whether `include` in Cargo.toml covers it.
fn is_packaged(path: &str) -> bool {
    let top = path.split('/').next().unwrap();
    top.starts_with("LICENSE-") || include_str!("../../Cargo.toml").contains(&format!("\"/{top}\""))
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut seen, mut broken) = (0, Vec::new());
    for page in build::pages() {
        let text = fs::read_to_string(&page).unwrap();
        for (number, (line, is_prose)) in (1..).zip(build::lines(&text)) {
            for (_, target) in build::link_targets(line).into_iter().filter(|_| is_prose) {
                seen += 1;
                broken.extend(
                    fault(&page, target).map(|why| format!("{page}:{number}: {target}: {why}")),
                );
            }
        }
    }
    assert!(seen > 50, "only {seen} links were found");
    assert!(broken.is_empty(), "\n{}", broken.join("\n"));
}

#[test]
fn a_broken_link_is_noticed() {
    for (target, expected) in [
        ("../README.md#tower-weir", None),
        ("../examples/fleet.rs", None),
        ("absent.md", Some("no such text file")),
        ("../src", Some("no such text file")),
        ("#absent", Some("no such heading")),
        ("../README.md#absent", Some("no such heading")),
    ] {
        assert_eq!(fault("docs/keys.md", target), expected, "{target}");
    }
}

#[test]
fn every_page_is_a_module_of_the_manual() {
    for page in build::pages() {
        let Some(file) = page.strip_prefix("docs/") else { continue };
        let line = format!(" {}: {file:?},", build::module_name(file));
        assert!(include_str!("../../src/manual.rs").contains(&line), "src/manual.rs lacks{line}");
    }
}
