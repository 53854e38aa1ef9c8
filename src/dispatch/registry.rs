//! Every handler that the program links, by op.

use std::any::{Any, TypeId, type_name};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::LazyLock;

use super::handler::Handler;
use super::op::Op;
use crate::error::{Error, Result, ensure};
use crate::fingerprint::Fingerprint;
use crate::tensor::Spec;

/// Registers one or more [`Handler`]s, from any crate of the program.
///
/// The linker drops a dependency that the program never names, and its handlers with it, so write
/// `use that_crate as _;`.
#[cfg(not(test))]
#[macro_export]
macro_rules! register {
    ($($handler:expr),+ $(,)?) => {
        $($crate::__inventory::submit!($crate::dispatch::Registration::new(&const { $handler }, module_path!()));)+
    };
}

/// No unit test dispatches, and registering would compile every op a second time.
#[cfg(test)]
#[macro_export]
macro_rules! register {
    ($($handler:expr),+ $(,)?) => {
        $(const _: fn() = || drop(const { $handler });)+
    };
}

/// A handler with the type of its op erased.
pub struct Registration {
    pub(super) handler: &'static (dyn Any + Sync),
    pub(super) info: HandlerInfo,
    pub(super) has_gradient: bool,
    pub(super) op: &'static str,
    pub(super) op_type: TypeId,
    type_name: fn() -> &'static str,
    /// Where it was registered.
    module: &'static str,
}

inventory::collect!(Registration);

impl Registration {
    /// For [`register!`](crate::register) alone.
    pub const fn new<O: Op>(handler: &'static Handler<O>, module: &'static str) -> Self {
        let info = HandlerInfo { name: handler.name, priority: handler.priority };
        let (op, has_gradient) = (O::NAME, handler.gradient.is_some());
        Self {
            handler,
            info,
            has_gradient,
            op,
            op_type: TypeId::of::<O>(),
            type_name: type_name::<O>,
            module,
        }
    }
}

/// A registered op.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpInfo {
    /// Its name.
    pub name: &'static str,
    /// The path of its type, which tells ops of one name apart.
    pub type_name: &'static str,
    /// Its handlers, from the highest priority down.
    pub handlers: Vec<HandlerInfo>,
}

/// A registered handler.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HandlerInfo {
    /// Its name.
    pub name: &'static str,
    /// Its priority.
    pub priority: i32,
}

/// The handlers of one op type, in an order that does not depend on the linker's.
struct Entry {
    name: &'static str,
    type_name: &'static str,
    /// Each with whether it is built in.
    handlers: Vec<(&'static Registration, bool)>,
    /// How many op types of the same name come before it.
    namesakes: usize,
    /// Where the lineage of its results starts.
    lineage: Fingerprint,
}

type Registry = HashMap<TypeId, Entry, BuildHasherDefault<Fingerprint>>;

fn is_built_in(path: &str) -> bool {
    path.starts_with("shardtensor::")
}

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let mut all: Vec<&Registration> = inventory::iter::<Registration>.into_iter().collect();
    all.sort_by_key(|one| {
        let (id, path) = (one.op_type, (one.type_name)());
        (one.op, is_built_in(path), path, id, Reverse(one.info.priority), one.info.name)
    });
    let mut registry = Registry::default();
    for of_name in all.chunk_by(|a, b| a.op == b.op) {
        let of_types = of_name.chunk_by(|a, b| a.op_type == b.op_type);
        for (namesakes, handlers) in of_types.enumerate() {
            let (name, id, type_name) =
                (handlers[0].op, handlers[0].op_type, (handlers[0].type_name)());
            let handlers = handlers.iter().map(|&one| (one, is_built_in(one.module))).collect();
            let mut lineage = Fingerprint::default();
            lineage.write(name.as_bytes());
            lineage.write_usize(namesakes);
            registry.insert(id, Entry { name, type_name, handlers, namesakes, lineage });
        }
    }
    registry
});

/// Every registered op, by name. Of those that share one, the program's come before the built-in.
/// It never fails, and does not communicate.
pub fn ops() -> Result<Vec<OpInfo>> {
    let mut entries: Vec<&Entry> = REGISTRY.values().collect();
    entries.sort_by_key(|entry| (entry.name, entry.namesakes));
    let describe = |entry: &Entry| OpInfo {
        name: entry.name,
        type_name: entry.type_name,
        handlers: entry.handlers.iter().map(|(one, _)| one.info).collect(),
    };
    Ok(entries.into_iter().map(describe).collect())
}

/// Whether the program has a handler of its own for an op. A fused op that replaces calls of that
/// one then makes those calls.
pub(crate) fn is_overridden<O: Op>() -> bool {
    let entry = REGISTRY.get(&TypeId::of::<O>());
    entry.is_some_and(|entry| entry.handlers.iter().any(|(_, is_built_in)| !is_built_in))
}

pub(super) struct Selected {
    pub registration: &'static Registration,
    pub is_built_in: bool,
    pub lineage: Fingerprint,
}

/// The handler for a call, among those whose priority is `below` some.
pub(super) fn select<O: Op>(
    op: &O,
    specs: &[&Spec],
    below: Option<i32>,
) -> Result<(&'static Handler<O>, Selected)> {
    let typed = |one: &Registration| (one.handler as &dyn Any).downcast_ref::<Handler<O>>();
    let accepts = |one: &Registration| typed(one).is_some_and(|one| (one.accepts)(op, specs));
    let selected =
        entry(TypeId::of::<O>(), O::NAME, type_name::<O>())?.best(op, specs, below, &accepts)?;
    Ok((typed(selected.registration).expect("it has accepted the call"), selected))
}

fn entry(id: TypeId, name: &'static str, type_name: &str) -> Result<&'static Entry> {
    REGISTRY.get(&id).ok_or_else(|| unregistered(name, type_name))
}

impl Entry {
    fn best(
        &self,
        op: &dyn Debug,
        specs: &[&Spec],
        below: Option<i32>,
        accepts: &dyn Fn(&Registration) -> bool,
    ) -> Result<Selected> {
        let is_low =
            |one: &&(&Registration, bool)| below.is_none_or(|top| one.0.info.priority < top);
        let mut handlers = self.handlers.iter().filter(is_low);
        let Some(&(best, is_built_in)) = handlers.find(|one| accepts(one.0)) else {
            let names = Vec::from_iter(self.handlers.iter().map(|one| one.0.info.name)).join(", ");
            let below = below.map_or(String::new(), |top| format!(" below priority {top}"));
            let reason =
                format!("no handler{below} accepts {op:?} on {specs:?}; the handlers are {names}");
            return Err(Error::invalid(self.name, reason));
        };
        let HandlerInfo { name, priority } = best.info;
        let tie =
            handlers.take_while(|one| one.0.info.priority == priority).find(|one| accepts(one.0));
        ensure!(
            tie.is_none(),
            self.name,
            "the handlers {name} and {} both accept {specs:?} with priority {priority}; give one a higher priority",
            tie.map_or("", |tie| tie.0.info.name),
        );
        Ok(Selected { registration: best, is_built_in, lineage: self.lineage.clone() })
    }
}

fn unregistered(name: &'static str, type_name: &str) -> Error {
    let namesake = REGISTRY.values().find(|entry| entry.name == name && entry.namesakes == 0);
    let namesake = namesake.map_or(String::new(), |other| {
        format!(" ({} has the same name, but is another op)", other.type_name)
    });
    let advice = "if another crate has one, name it with `use that_crate as _;`";
    Error::invalid(name, format!("no handler is registered for {type_name}{namesake}; {advice}"))
}
