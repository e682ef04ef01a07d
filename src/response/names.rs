//! Assigns names that are unique regardless of case, in amortized constant time for each.

use hashbrown::HashTable;

/// FNV-1a of the lower-case name. It needs no key, since clients do not choose these names.
pub(super) fn hash_name(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01b3)
    })
}

#[derive(Default)]
pub(crate) struct UniqueNames(HashTable<Entry>);

struct Entry {
    name: String,
    /// The highest number that has been tried as a suffix of `name`.
    last_suffix: usize,
}

impl UniqueNames {
    /// Reserves and returns `name` or, if that is in use, the first free of `name-2`, `name-3`, ...
    pub(crate) fn assign(&mut self, name: String) -> &str {
        while let Some(entry) = self.find_entry(&name) {
            entry.last_suffix += 1;
            let numbered = format!("{name}-{}", entry.last_suffix);
            if self.find_entry(&numbered).is_none() {
                return self.insert(numbered);
            }
        }
        self.insert(name)
    }

    fn find_entry(&mut self, name: &str) -> Option<&mut Entry> {
        self.0.find_mut(hash_name(name), |entry| entry.name.eq_ignore_ascii_case(name))
    }

    fn insert(&mut self, name: String) -> &str {
        let (hash, entry) = (hash_name(&name), Entry { name, last_suffix: 1 });
        &self.0.insert_unique(hash, entry, |entry| hash_name(&entry.name)).into_mut().name
    }
}

impl<'a> FromIterator<&'a str> for UniqueNames {
    fn from_iter<I: IntoIterator<Item = &'a str>>(names: I) -> Self {
        let mut unique_names = Self::default();
        for name in names {
            if unique_names.find_entry(name).is_none() {
                unique_names.insert(name.into());
            }
        }
        unique_names
    }
}
