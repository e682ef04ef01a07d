//! The ways that an upstream may read a path. A rule applies if any reading matches, and an
//! exemption only if all do.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// A set of readings, with a bit for each of those that [`all`] returns.
pub(super) type Readings = u8;
pub(super) const EVERY_READING: Readings = 0b1_1111;
const CASE_KEPT: Readings = 0b0_1001;

/// Calls `each` once for every distinct spelling of `path`, with the readings that give it.
#[inline]
pub(super) fn distinct(path: &[u8], mut each: impl FnMut(&[u8], Readings)) {
    if is_plain(path) {
        return each(path, EVERY_READING);
    }
    // Capitals alone are common, as in an id, and need none of the work below.
    let lower = path.to_ascii_lowercase();
    if is_plain(&lower) {
        each(path, CASE_KEPT);
        return each(&lower, EVERY_READING & !CASE_KEPT);
    }
    let (all, mut done) = (all(path), 0);
    for (at, text) in all.iter().enumerate() {
        if done & 1 << at == 0 {
            let same = all.iter().enumerate().filter(|(_, other)| *other == text);
            let readings = same.fold(0, |readings, (at, _)| readings | 1 << at);
            done |= readings;
            each(text, readings);
        }
    }
}

/// Whether every normalization leaves `path` unchanged.
#[inline]
fn is_plain(path: &[u8]) -> bool {
    const SLASH: u8 = 1;
    const DOT: u8 = 2;
    const SPECIAL: u8 = 4;
    static CLASSES: [u8; 256] = {
        let (mut classes, mut byte) = ([0; 256], 0);
        while byte < 256 {
            classes[byte] = match byte as u8 {
                b'/' => SLASH,
                b'.' => DOT,
                b'A'..=b'Z' | b'%' | b';' | b'\\' | b' ' | 0x80.. => SPECIAL,
                _ => 0,
            };
            byte += 1;
        }
        classes
    };
    let (mut previous, mut is_changed) = (0, false);
    for &byte in path {
        let class = CLASSES[usize::from(byte)];
        // Or one of `//`, `/.` and `./`.
        is_changed |= (class == SPECIAL) | (previous * class == SLASH) | (previous * class == DOT);
        previous = class;
    }
    path.starts_with(b"/") && !is_changed && (previous == 0 || path.len() == 1)
}

/// As axum reads it, as Express does, as nginx does without and with regard to case, and as servlet
/// containers and IIS do.
fn all(path: &[u8]) -> [Vec<u8>; 5] {
    let normal = resolve(&Cow::from(percent_decode(path)), |segment| segment);
    [path.into(), path.to_ascii_lowercase(), normal.to_ascii_lowercase(), normal, lenient(path)]
}

/// Drops `;parameters`, takes `\` for `/`, drops a segment's final dots and spaces, and ignores case.
fn lenient(path: &[u8]) -> Vec<u8> {
    let segments = path.split(|&byte| byte == b'/');
    let bare = segments.filter_map(|segment| segment.split(|&byte| byte == b';').next());
    let bare = Vec::from_iter(bare).join(&b'/');
    let text = percent_decode(&bare).decode_utf8_lossy().replace('\\', "/").to_lowercase();
    resolve(text.as_bytes(), |segment| {
        let kept = segment.iter().rposition(|byte| !matches!(byte, b'.' | b' '));
        &segment[..kept.map_or(0, |last| last + 1)]
    })
}

/// Merges slashes, resolves dots, drops a trailing slash, and passes each name through `trim`.
fn resolve(path: &[u8], trim: fn(&[u8]) -> &[u8]) -> Vec<u8> {
    let mut normal = Vec::with_capacity(path.len());
    for segment in path.split(|&byte| byte == b'/') {
        if segment == b".." {
            normal.truncate(normal.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
        } else if !matches!(trim(segment), b"" | b".") {
            normal.push(b'/');
            normal.extend_from_slice(trim(segment));
        }
    }
    if normal.is_empty() { b"/".into() } else { normal }
}
