//! The source imports only from lower floors, and no files import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// The paths in one file, from the root of the crate.
#[derive(Default)]
struct File {
    /// All but those of a `pub use`, which only forwards a name.
    used: Vec<Module>,
    /// Those of any `use`. Other files may reach their names through this one.
    named: Vec<Module>,
}

fn read(folder: &Path, module: &[String], files: &mut BTreeMap<Module, File>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let is_parent = ["lib", "mod"].contains(&name);
        let module = [module, &Vec::from_iter((!is_parent).then(|| name.to_owned()))].concat();
        if !path.is_dir() {
            let text = fs::read_to_string(&path).unwrap();
            files.insert(module.clone(), parse(&module, &text));
        } else if name != "bin" {
            read(&path, &module, files);
        }
    }
}

fn parse(module: &[String], text: &str) -> File {
    let (source, mut file) =
        (text.split("#[cfg(test)]\nmod tests {").next().unwrap(), File::default());
    scan(module, source.parse().unwrap(), &mut file);
    file
}

fn scan(module: &[String], stream: TokenStream, file: &mut File) {
    let (tokens, mut at) = (Vec::from_iter(stream), 0);
    while let Some(token) = tokens.get(at) {
        let (start, paths) = (at, paths(&tokens, &mut at));
        if let (TokenTree::Group(group), true) = (token, at == start) {
            scan(module, group.stream(), file);
        }
        at = at.max(start + 1);
        let is = |back, word: &str| matches!(start.checked_sub(back).map(|at| &tokens[at]), Some(TokenTree::Ident(found)) if found == word);
        let is_forwarded = is(1, "use") && (is(2, "pub") || is(3, "pub"));
        for path in paths.iter().filter(|path| path.len() > 1) {
            let up = path.iter().take_while(|name| *name == "super").count();
            let absolute = match &*path[0] {
                "crate" => path[1..].to_vec(),
                "self" => [module, &path[1..]].concat(),
                _ => [&module[..module.len() - up], &path[up..]].concat(),
            };
            file.named.extend(is(1, "use").then(|| absolute.clone()));
            file.used.extend((!is_forwarded).then_some(absolute));
        }
    }
}

/// Reads `a::b`, or each path of `a::{b, c::d}`.
fn paths(tokens: &[TokenTree], at: &mut usize) -> Vec<Module> {
    let Some(TokenTree::Ident(name)) = tokens.get(*at) else { return Vec::new() };
    let is_colon =
        |at| matches!(tokens.get(at), Some(TokenTree::Punct(punct)) if punct.as_char() == ':');
    let goes_on = is_colon(*at + 1) && is_colon(*at + 2);
    *at += if goes_on { 3 } else { 1 };
    let mut rests = match tokens.get(*at).filter(|_| goes_on) {
        Some(TokenTree::Group(list)) if list.delimiter() == Delimiter::Brace => {
            *at += 1;
            let list = Vec::from_iter(list.stream());
            let items = list.split(|token| token.to_string() == ",");
            items.flat_map(|item| paths(item, &mut 0)).collect()
        }
        Some(_) => paths(tokens, at),
        None => Vec::new(),
    };
    rests.resize(rests.len().max(1), Vec::new());
    rests.into_iter().map(|rest| [vec![name.to_string()], rest].concat()).collect()
}

/// The files that define what a path names. Under `cfg` there may be several.
fn resolve(path: &[String], files: &BTreeMap<Module, File>) -> Vec<Module> {
    let depth =
        |path: &[String]| (0..=path.len()).rfind(|&len| files.contains_key(&path[..len])).unwrap();
    let len = depth(path);
    let is_elsewhere = |target: &&Module| target[..depth(target)] != path[..len];
    let named = files[&path[..len]].named.iter().filter(is_elsewhere);
    let targets = named.filter(|target| target.last() == path.get(len));
    let found = Vec::from_iter(targets.flat_map(|target| resolve(target, files)));
    if found.is_empty() { vec![path[..len].to_vec()] } else { found }
}

fn imports(files: &BTreeMap<Module, File>) -> Imports {
    let of = |(module, file): (&Module, &File)| {
        let found = file.used.iter().flat_map(|path| resolve(path, files));
        (module.clone(), found.filter(|other| other != module && !other.is_empty()).collect())
    };
    files.iter().map(of).collect()
}

fn imports_of_the_crate() -> Imports {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut files);
    imports(&files)
}

/// The files that lie in circles, or between them.
fn circles(mut imports: Imports) -> Vec<String> {
    loop {
        let before = imports.clone();
        imports.retain(|module, used| {
            used.iter().any(|other| before.contains_key(other))
                && before.values().any(|used| used.contains(module))
        });
        if imports.len() == before.len() {
            return imports.keys().map(|module| module.join("/")).collect();
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(circles(imports_of_the_crate()), [""; 0]);
}

#[test]
fn a_circle_is_found_through_lists_macros_and_forwarded_names() {
    let sources = [
        ("", "pub use a::Thing;"),
        ("a", "mod b; mod c; pub(crate) use b::Thing;"),
        ("a/b", "use super::{c::{self, f}, other};"),
        ("a/c", "fn f() { m!(crate::d::g()); }"),
        ("d", "use crate::{Error, Thing}; // crate::e::h"),
        ("e", "use crate::d::g;"),
    ];
    let files = sources.map(|(name, text)| {
        let module = Vec::from_iter(name.split_terminator('/').map(String::from));
        (module.clone(), parse(&module, text))
    });
    assert_eq!(circles(imports(&files.into())), ["a/b", "a/c", "d"]);
}

#[test]
fn each_module_imports_only_from_those_below_it_in_the_manual() {
    let rows = include_str!("../../docs/architecture.md")
        .lines()
        .skip_while(|line| !line.starts_with("| module"));
    let floors = Vec::from_iter(
        rows.take_while(|line| line.starts_with('|')).map(|row| row.split('|').nth(1).unwrap()),
    );
    let floor = |module: &Module| {
        let found = floors.iter().position(|names| names.contains(&format!("`{}`", module[0])));
        found.unwrap_or_else(|| panic!("docs/architecture.md has no floor for {module:?}"))
    };
    let mut wrong = Vec::new();
    for (module, used) in imports_of_the_crate().iter().filter(|(module, _)| !module.is_empty()) {
        let upward =
            used.iter().filter(|other| other[0] != module[0] && floor(other) <= floor(module));
        wrong.extend(
            upward.map(|other| format!("{} imports {}", module.join("/"), other.join("/"))),
        );
    }
    assert_eq!(wrong, [""; 0]);
}
