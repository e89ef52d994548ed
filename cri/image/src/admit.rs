//! Puts an image before the node's rules: as it comes in, and again before it is used.
//!
//! A pull asks the registry for the signatures, and those of an accepted image are stored with it.
//! A load or a use goes by the signatures at hand, and asks the registry only if they do not do.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use crate::error::{Error, ErrorKind, Result};
use crate::import::{Import, Source};
use crate::limits;
use crate::memory::Room;
use crate::registry::Registry;
use crate::store::{Blob, ImageRecord, Origin, SOURCE, no_such_image};
use crate::trust::{Rules, Signature, Subject};
use crate::{Digest, Login, Reference, Store, Verdict};

/// The rules of one namespace, as they were at one moment.
pub(crate) struct Admission<'a> {
    store: &'a Store,
    rules: Option<Arc<Rules>>,
}

/// A verdict, and the signatures that it rests on.
type Judgement = (Verdict, Vec<Signature>);

impl<'a> Admission<'a> {
    pub async fn new(store: &'a Store, namespace: Option<&str>) -> Result<Self> {
        let (options, namespace) = (store.options(), namespace.map(str::to_owned));
        let rules = spawn_blocking(move || Rules::read(&options.trust, namespace.as_deref()));
        Ok(Self { store, rules: rules.await??.map(Arc::new) })
    }

    /// Judges by what the registry has now. Returns the signatures to store.
    pub async fn admit_from(
        &self,
        registry: &Registry,
        subject: Subject,
    ) -> Result<Vec<Signature>> {
        let Some(rules) = &self.rules else { return Ok(Vec::new()) };
        let found = find_signatures(rules, registry, &subject).await?;
        accepted(conclude(rules, &subject, apply_policy(rules, &subject, found).await?).await)
    }

    /// Judges by `at_hand` if that does. Returns the signatures to store.
    pub async fn admit_with(
        &self,
        at_hand: Vec<Signature>,
        subject: Subject,
        room: &Arc<Room>,
    ) -> Result<Vec<Signature>> {
        accepted(self.judge_with(at_hand, &subject, room).await?)
    }

    async fn judge_with(
        &self,
        at_hand: Vec<Signature>,
        subject: &Subject,
        room: &Arc<Room>,
    ) -> Result<Judgement> {
        let Some(rules) = &self.rules else { return Ok((without_rules(), at_hand)) };
        let mut judgement = apply_policy(rules, subject, at_hand).await?;
        if let Some(name) = &subject.name
            && !judgement.0.is_accepted
            && rules.wants_signatures(Some(name))
        {
            let ask = async {
                let login = Login::default();
                let registry = Registry::within(room.clone(), self.store, name, &login).await?;
                find_signatures(rules, &registry, subject).await
            };
            match ask.await {
                Ok(found) if found.is_empty() => {}
                Ok(found) => judgement = apply_policy(rules, subject, found).await?,
                Err(error) => judgement.0.reasons.push(error.to_string()),
            }
        }
        Ok(conclude(rules, subject, judgement).await)
    }

    /// Judges a stored image under each name in turn, until one is accepted. Also returns the way
    /// by which that came, and the signatures if they are new.
    async fn judge_stored(
        &self,
        record: &ImageRecord,
        asked_as: &str,
        room: &Arc<Room>,
    ) -> Result<(Verdict, Option<(Origin, Vec<Signature>)>)> {
        let mut reasons = Vec::new();
        for name in names_to_judge(record, asked_as) {
            let text = name.as_ref().map(Reference::to_string).unwrap_or_default();
            let origin = record.origin_of(&text);
            let stored = self.store.signatures(&origin, room).await?;
            let subject = Subject { name, path: origin.path.clone() };
            let (verdict, used) = self.judge_with(stored.clone(), &subject, room).await?;
            if verdict.is_accepted {
                return Ok((verdict, (used != stored).then_some((origin, used))));
            }
            reasons.extend(verdict.reasons);
        }
        Ok((Verdict { is_accepted: false, reasons }, None))
    }
}

impl Store {
    /// Judges a stored image for a pod of this namespace, whose manifest calls it `asked_as`.
    /// Returns the id of the image that was accepted, or `None` if there are no rules.
    pub async fn admit(
        &self,
        name: &str,
        asked_as: &str,
        namespace: &str,
    ) -> Result<Option<Digest>> {
        let admission = Admission::new(self, Some(namespace)).await?;
        if admission.rules.is_none() {
            return Ok(None);
        }
        Box::pin(async {
            let (record, name) = self.record(name)?;
            let asked_as = if asked_as.is_empty() { &name } else { asked_as };
            let room = Arc::new(self.memory().admit_use().await);
            let (verdict, news) = admission.judge_stored(&record, asked_as, &room).await?;
            accepted((verdict, Vec::new()))?;
            if let Some((origin, signatures)) = news
                && let Err(error) = self.add_signatures(&record.id, origin, signatures, &room).await
            {
                tracing::warn!(%error, "an image's signatures will have to be fetched again");
            }
            Ok(Some(record.id))
        })
        .await
    }

    /// What a pull would make of an image. Nothing is stored.
    pub async fn judge_remote(
        &self,
        reference: &Reference,
        login: &Login,
        namespace: Option<&str>,
    ) -> Result<Verdict> {
        let Some(rules) = Admission::new(self, namespace).await?.rules else {
            return Ok(without_rules());
        };
        let registry = Registry::new(self, reference, login).await?;
        let mut import = Import::new(self, &registry, false);
        import.resolve(registry.resolve().await?).await?;
        let subject = Subject { name: Some(reference.clone()), path: import.path };
        let found = find_signatures(&rules, &registry, &subject).await?;
        Ok(conclude(&rules, &subject, apply_policy(&rules, &subject, found).await?).await.0)
    }

    /// What [`Store::admit`] would make of an image. Nothing is stored.
    pub async fn judge_stored(&self, name: &str, namespace: Option<&str>) -> Result<Verdict> {
        let (admission, (record, name)) =
            (Admission::new(self, namespace).await?, self.record(name)?);
        let room = Arc::new(self.memory().admit_import(SOURCE).await);
        Ok(admission.judge_stored(&record, &name, &room).await?.0)
    }

    async fn signatures(&self, origin: &Origin, room: &Room) -> Result<Vec<Signature>> {
        let Some(digest) = &origin.signatures else { return Ok(Vec::new()) };
        let Some(stored) = self.document(digest, room).await? else { return Ok(Vec::new()) };
        room.parse(stored, parse_signatures).await
    }

    /// A blob of `new`, and of as many of the signatures that the image has already as fit. Those
    /// may be from another repository, or for another namespace's policy.
    pub(crate) async fn stage_signatures(
        &self,
        id: &Digest,
        origin: &Origin,
        new: Vec<Signature>,
        room: &Room,
    ) -> Result<Option<Blob>> {
        if new.is_empty() {
            return Ok(None);
        }
        let origins = self.record(&id.to_string()).into_iter().flat_map(|(it, _)| it.origins);
        let mut all = match origins.into_iter().find(|known| known.target() == origin.target()) {
            Some(known) => self.signatures(&known, room).await?,
            None => Vec::new(),
        };
        let unknown: Vec<_> = new.iter().filter(|one| !all.contains(one)).cloned().collect();
        all.extend(unknown);
        let encode = |list: &[Signature]| serde_json::to_vec(list).map_err(Error::corrupt);
        let mut text = encode(&all)?;
        if limits::SIGNATURES.check(all.len()).and(limits::MANIFEST.check(text.len())).is_err() {
            text = encode(&new)?;
        }
        self.stage(&Digest::of(&text), text.into()).await.map(Some)
    }

    async fn add_signatures(
        &self,
        id: &Digest,
        origin: Origin,
        new: Vec<Signature>,
        room: &Room,
    ) -> Result<()> {
        let Some(blob) = self.stage_signatures(id, &origin, new, room).await? else {
            return Ok(());
        };
        let (signatures, name) = (Some(blob.digest.clone()), id.to_string());
        let amend = move |known: Option<ImageRecord>| {
            let mut record = known.ok_or_else(|| no_such_image(&name))?;
            let now = record.origins.iter().find(|known| known.target() == origin.target());
            let origin =
                Origin { signatures: signatures.clone(), ..now.unwrap_or(&origin).clone() };
            record.set_origin(origin);
            Ok(record)
        };
        self.commit(id.clone(), vec![blob], amend).await.map(drop)
    }
}

pub(crate) fn parse_signatures(text: &[u8]) -> Result<Vec<Signature>> {
    let malformed = |error| Error::corrupt(format!("malformed list of signatures: {error}"));
    let signatures: Vec<_> = serde_json::from_slice(text).map_err(malformed)?;
    limits::SIGNATURES.check(signatures.len()).map(|()| signatures)
}

/// The name that a pod asks for, if the image has it. Otherwise the pod could as well have asked
/// for any of the image's names.
fn names_to_judge(record: &ImageRecord, asked_as: &str) -> Vec<Option<Reference>> {
    let asked = asked_as.parse::<Reference>().ok();
    if asked.as_ref().is_some_and(|name| record.names.contains(&name.to_string())) {
        return vec![asked];
    }
    let mut names: Vec<Reference> = record.names.iter().filter_map(|it| it.parse().ok()).collect();
    // Its tag has moved on to another image since the kubelet looked it up.
    let is_beside = |name: &Reference| {
        let place = |name: &Reference| (name.registry().to_owned(), name.repository().to_owned());
        asked.as_ref().is_some_and(|asked| place(asked) == place(name))
    };
    if names.iter().any(is_beside) {
        names.retain(is_beside);
    }
    names.truncate(NAMES_JUDGED);
    if names.is_empty() { vec![None] } else { names.into_iter().map(Some).collect() }
}

/// Each may cost a round of requests to a registry.
const NAMES_JUDGED: usize = 8;

async fn find_signatures(
    rules: &Rules,
    registry: &Registry,
    subject: &Subject,
) -> Result<Vec<Signature>> {
    let mut found = Vec::new();
    for document in subject.path.iter().filter(|_| rules.wants_signatures(subject.name.as_ref())) {
        let of_one = registry.signatures(&document.digest).await;
        let what =
            || format!("cannot get the signatures of {} from {}", document.digest, registry.name());
        found.extend(of_one.map_err(|error| error.during(what()))?);
    }
    Ok(found)
}

async fn apply_policy(
    rules: &Arc<Rules>,
    subject: &Subject,
    signatures: Vec<Signature>,
) -> Result<Judgement> {
    let (rules, subject) = (rules.clone(), subject.clone());
    Ok(spawn_blocking(move || (rules.judge(&subject, &signatures), signatures)).await?)
}

/// What the policy accepts goes on to the verifiers.
async fn conclude(
    rules: &Rules,
    subject: &Subject,
    (mut verdict, signatures): Judgement,
) -> Judgement {
    if verdict.is_accepted {
        let Verdict { is_accepted, reasons } = rules.ask_verifiers(subject).await;
        verdict.is_accepted = is_accepted;
        verdict.reasons.extend(reasons);
    }
    (verdict, signatures)
}

fn accepted((verdict, signatures): Judgement) -> Result<Vec<Signature>> {
    match verdict.is_accepted {
        true => Ok(signatures),
        false => Err(Error::new(ErrorKind::Untrusted, verdict.reasons.join("; "))),
    }
}

fn without_rules() -> Verdict {
    Verdict { is_accepted: true, reasons: vec!["there is no policy and no verifier".into()] }
}
