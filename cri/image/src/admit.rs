//! Puts an image before the node's rules: as it comes in, and again before it is used.
//!
//! A pull asks the registry for the signatures, and those of an accepted image are stored with it.
//! A load or a use goes by the signatures at hand, and asks the registry only if they do not do.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, ErrorKind, Result};
use crate::import::Import;
use crate::limits;
use crate::memory::Room;
use crate::registry::Registry;
use crate::store::{Blob, ImageRecord, Origin, no_such_image};
use crate::trust::{Found, Rules, Signature, Subject};
use crate::{Digest, Login, Reference, Store, Verdict};

/// Each may cost a round of requests to a registry.
const NAMES_JUDGED: usize = 8;
/// How long the use of a stored image may wait for registries. Its pod cannot be stopped meanwhile.
const PATIENCE: Duration = Duration::from_secs(20);
/// A refusal travels in a header of the reply, which is cut at 2,000 characters.
const REFUSAL_BYTES: usize = 1600;
const OF_AN_EARLIER_RELEASE: &str =
    "an earlier release stored it and kept only its digest, so pulling it again may help";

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
        let (verdict, signatures) = self.judge_from(registry, &subject).await?;
        accepted(verdict).map(|()| signatures)
    }

    /// Judges by `at_hand` if that does. Returns the signatures to store.
    pub async fn admit_with(
        &self,
        at_hand: Vec<Signature>,
        subject: Subject,
        room: &Arc<Room>,
    ) -> Result<Vec<Signature>> {
        let (mut verdict, mut signatures) = self.apply_policy(&subject, at_hand).await?;
        if let Some(name) = self.worth_asking(&subject, &verdict) {
            (verdict, signatures) = self.judge_again(name, &subject, signatures, room).await?;
        }
        accepted(self.conclude(&subject, verdict).await).map(|()| signatures)
    }

    async fn judge_from(&self, registry: &Registry, subject: &Subject) -> Result<Judgement> {
        let mut found = Found::default();
        if self.wants_signatures(subject) {
            found = registry.signatures(&subject.path).await;
        }
        // The registry has failed, and not the image.
        if let Some(trouble) = found.trouble.take_if(|_| found.signatures.is_empty()) {
            return Err(trouble);
        }
        let (verdict, signatures) = self.apply_found(subject, found).await?;
        Ok((self.conclude(subject, verdict).await, signatures))
    }

    /// The policy's verdict once the registry's signatures have joined those at hand.
    async fn judge_again(
        &self,
        name: &Reference,
        subject: &Subject,
        at_hand: Vec<Signature>,
        room: &Arc<Room>,
    ) -> Result<Judgement> {
        let mut found = Found::default();
        let registry = Registry::within(room.clone(), self.store, name, &Login::default()).await;
        if let Some(registry) = found.note(registry) {
            found = registry.signatures(&subject.path).await;
        }
        self.apply_found(subject, found.and(at_hand)).await
    }

    /// Judges a stored image under each name in turn, until one is accepted.
    async fn judge_stored(&self, image: &ImageRecord, asked: &str, keeps: bool) -> Result<Verdict> {
        let (mut reasons, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        for (name, origin) in ways_to_judge(image, asked) {
            let subject = Subject { name, path: origin.path.clone() };
            let mut verdict = self.judge_offline(&subject, &origin).await?;
            if let Some(name) = self.worth_asking(&subject, &verdict) {
                let owner = keeps.then_some(&image.id);
                match timeout_at(deadline, self.judge_online(name, &subject, origin, owner)).await {
                    Ok(second) => verdict = second?,
                    Err(_) => verdict.reasons.push(format!(
                        "{} has yielded no further signatures in {PATIENCE:?}",
                        name.registry()
                    )),
                }
            }
            let mut verdict = self.conclude(&subject, verdict).await;
            if verdict.is_accepted {
                return Ok(verdict);
            }
            if subject.path.iter().any(|document| document.size == 0) {
                verdict.reasons.push(OF_AN_EARLIER_RELEASE.into());
            }
            if !reasons.ends_with(&verdict.reasons) {
                reasons.extend(verdict.reasons);
            }
        }
        Ok(Verdict { is_accepted: false, reasons })
    }

    /// All containers share one place for this, so it is not held while a registry or a
    /// verifier takes its time.
    async fn judge_offline(&self, subject: &Subject, origin: &Origin) -> Result<Verdict> {
        if !self.wants_signatures(subject) {
            return Ok(self.apply_policy(subject, Vec::new()).await?.0);
        }
        let room = self.store.memory().admit_use().await;
        let stored = self.store.signatures(origin, &room).await?;
        Ok(self.apply_policy(subject, stored).await?.0)
    }

    /// Takes a pull's place. If the policy accepts, the signatures are stored with `owner`.
    async fn judge_online(
        &self,
        name: &Reference,
        subject: &Subject,
        origin: Origin,
        owner: Option<&Digest>,
    ) -> Result<Verdict> {
        let room = Arc::new(self.store.memory().admit_import(name.registry()).await);
        let stored = self.store.signatures(&origin, &room).await?;
        let (verdict, signatures) = self.judge_again(name, subject, stored, &room).await?;
        if let Some(id) = owner.filter(|_| verdict.is_accepted)
            && let Err(error) = self.store.add_signatures(id, origin, signatures, &room).await
        {
            tracing::warn!(%error, "an image's signatures will have to be fetched again");
        }
        Ok(verdict)
    }

    fn wants_signatures(&self, subject: &Subject) -> bool {
        self.rules.as_ref().is_some_and(|rules| rules.wants_signatures(subject.name.as_ref()))
    }

    /// The name whose registry could yet turn this verdict.
    fn worth_asking<'s>(&self, subject: &'s Subject, verdict: &Verdict) -> Option<&'s Reference> {
        subject.name.as_ref().filter(|_| !verdict.is_accepted && self.wants_signatures(subject))
    }

    async fn apply_policy(&self, subject: &Subject, all: Vec<Signature>) -> Result<Judgement> {
        let Some(rules) = self.rules.clone() else { return Ok((without_rules(), all)) };
        let subject = subject.clone();
        Ok(spawn_blocking(move || (rules.judge(&subject, &all), all)).await?)
    }

    /// A refusal also says why the search may have missed something.
    async fn apply_found(&self, subject: &Subject, found: Found) -> Result<Judgement> {
        let Found { signatures, trouble, .. } = found;
        let (mut verdict, signatures) = self.apply_policy(subject, signatures).await?;
        match trouble.filter(|_| !verdict.is_accepted) {
            Some(error) if error.kind() == ErrorKind::Storage => return Err(error),
            trouble => verdict.reasons.extend(trouble.map(|error| error.to_string())),
        }
        Ok((verdict, signatures))
    }

    /// What the policy accepts goes on to the verifiers.
    async fn conclude(&self, subject: &Subject, mut verdict: Verdict) -> Verdict {
        if let Some(rules) = self.rules.as_ref().filter(|_| verdict.is_accepted) {
            let Verdict { is_accepted, reasons } = rules.ask_verifiers(subject).await;
            verdict.is_accepted = is_accepted;
            verdict.reasons.extend(reasons);
        }
        verdict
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
        let (record, name) = self.record(name)?;
        let asked = if asked_as.is_empty() { &name } else { asked_as };
        let verdict = Box::pin(admission.judge_stored(&record, asked, true)).await;
        let outcome = verdict.and_then(accepted).map(|()| Some(record.id));
        outcome.map_err(|error| error.during(format!("cannot use {asked:.300}")))
    }

    /// What a pull would make of an image. Nothing is stored.
    pub async fn judge_remote(
        &self,
        reference: &Reference,
        login: &Login,
        namespace: Option<&str>,
    ) -> Result<Verdict> {
        let admission = Admission::new(self, namespace).await?;
        if admission.rules.is_none() {
            return Ok(without_rules());
        }
        let registry = Registry::new(self, reference, login).await?;
        let mut import = Import::new(self, &registry, false);
        import.resolve(registry.resolve().await?).await?;
        let subject = Subject { name: Some(reference.clone()), path: import.path };
        Ok(admission.judge_from(&registry, &subject).await?.0)
    }

    /// What [`Store::admit`] would make of an image. Nothing is stored.
    pub async fn judge_stored(&self, name: &str, namespace: Option<&str>) -> Result<Verdict> {
        let (record, name) = self.record(name)?;
        Admission::new(self, namespace).await?.judge_stored(&record, &name, false).await
    }

    /// A list that is damaged counts as empty, so that the registry's can replace it.
    async fn signatures(&self, origin: &Origin, room: &Room) -> Result<Vec<Signature>> {
        let Some(digest) = &origin.signatures else { return Ok(Vec::new()) };
        let Some(stored) = self.document(digest, room).await? else { return Ok(Vec::new()) };
        // We wrote it, and it takes no more room once it is parsed. So it waits for no loan.
        Ok(spawn_blocking(move || parse_signatures(&stored).unwrap_or_default()).await?)
    }

    /// A blob of `new`, and of as many of the signatures that the image has already as fit. Those
    /// may be from another repository, or for another namespace's policy.
    pub(crate) async fn stage_signatures(
        &self,
        id: &Digest,
        origin: &Origin,
        mut new: Vec<Signature>,
        room: &Room,
    ) -> Result<Option<Blob>> {
        // An archive gives each of its images the signatures of all.
        new.retain(|signature| signature.is_of(&origin.path));
        if new.is_empty() {
            return Ok(None);
        }
        let origins = self.record(&id.to_string()).into_iter().flat_map(|(it, _)| it.origins);
        let earlier = match origins.into_iter().find(|known| known.target() == origin.target()) {
            Some(known) => self.signatures(&known, room).await?,
            None => Vec::new(),
        };
        let mut all = Found::default().and(new).and(earlier).signatures;
        // So that the same signatures make the same blob, and nothing has to be written.
        all.sort();
        let text = serde_json::to_vec(&all).map_err(Error::corrupt)?;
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

/// The names under which to judge an image, each with the way by which it came. That is the name
/// which a pod asks for, if the image has it. Otherwise the pod could as well have asked for any.
fn ways_to_judge(record: &ImageRecord, asked: &str) -> Vec<(Option<Reference>, Origin)> {
    let way = |name: &Reference, own: &Reference| {
        (Some(name.clone()), record.origin_of(&own.to_string()))
    };
    let names: Vec<Reference> = record.names.iter().filter_map(|it| it.parse().ok()).collect();
    if let Ok(asked) = asked.parse::<Reference>() {
        if names.contains(&asked) {
            return vec![way(&asked, &asked)];
        }
        // The tag has moved on since the kubelet looked it up, and has left a repo digest behind.
        let is_left = |own: &&Reference| {
            asked.digest().is_none() && own.digest().is_some_and(|it| asked.at(it.clone()) == **own)
        };
        let left = names.iter().filter(is_left).take(NAMES_JUDGED);
        let ways: Vec<_> = left.map(|own| way(&asked, own)).collect();
        if !ways.is_empty() {
            return ways;
        }
    }
    if names.is_empty() {
        return vec![(None, record.origin_of(""))];
    }
    names.iter().take(NAMES_JUDGED).map(|own| way(own, own)).collect()
}

fn accepted(verdict: Verdict) -> Result<()> {
    if verdict.is_accepted {
        return Ok(());
    }
    let mut reasons = verdict.reasons.join("; ");
    if reasons.len() > REFUSAL_BYTES {
        reasons.replace_range(reasons.floor_char_boundary(REFUSAL_BYTES).., "...");
    }
    Err(Error::new(ErrorKind::Untrusted, reasons))
}

fn without_rules() -> Verdict {
    Verdict { is_accepted: true, reasons: vec!["there is no policy and no verifier".into()] }
}
