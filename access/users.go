// Package access holds users and their permissions, with RabbitMQ's rules. One [Users] value can
// guard an AMQP server and an admin page, and be changed while they serve.
package access

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
)

// The tags that have a meaning in RabbitMQ.
const (
	Administrator = "administrator"
	Monitoring    = "monitoring"
	Policymaker   = "policymaker"
	Management    = "management"
	// Impersonator lets a user publish with another's user-id.
	Impersonator = "impersonator"
)

const guest = "guest"

var (
	// ErrRefused is the error for a login that fails, for whichever reason.
	ErrRefused = errors.New("login refused")
	// ErrNoUser is the error for giving permissions to a user who does not exist.
	ErrNoUser = errors.New("no such user")
)

// User is someone who can log in. The user named "guest" can do so from loopback only.
type User struct {
	Name     string
	Password Password
	Tags     []string
	// AllVhosts allows everything in each vhost for which the user has no [Permission].
	AllVhosts bool
}

// HasTag reports whether the user has any of the tags.
func (u User) HasTag(tags ...string) bool {
	return slices.ContainsFunc(u.Tags, func(tag string) bool { return slices.Contains(tags, tag) })
}

// Users is a set of users and their permissions, kept in memory. The zero value is empty and
// lets nobody in. It is safe for concurrent use.
type Users struct {
	mu       sync.RWMutex
	accounts map[string]*account
	changed  chan struct{}
	version  atomic.Uint64
}

type account struct {
	User
	permissions map[string]*rules            // by vhost
	topics      map[string]map[string]*rules // by vhost and exchange; the inner maps are never changed
}

// Guest returns a set with RabbitMQ's default user: guest, with the password guest, an
// administrator who may do everything but only from loopback.
func Guest() *Users {
	u := new(Users)
	_ = u.Set(User{Name: guest, Password: HashPassword(guest), Tags: []string{Administrator}, AllVhosts: true}) // has a name
	return u
}

// Set adds a user, or replaces the one of that name and keeps their permissions.
func (u *Users) Set(user User) error {
	if user.Name == "" {
		return errors.New("a user needs a name")
	}
	user.Tags = slices.Clone(user.Tags)
	u.mu.Lock()
	defer u.unlockChanged()
	a := u.accounts[user.Name]
	if a == nil {
		a = &account{permissions: map[string]*rules{}, topics: map[string]map[string]*rules{}}
		if u.accounts == nil {
			u.accounts = map[string]*account{}
		}
		u.accounts[user.Name] = a
	}
	a.User = user
	return nil
}

// Delete removes a user, if there is one, with their permissions.
func (u *Users) Delete(name string) {
	u.mu.Lock()
	defer u.unlockChanged()
	delete(u.accounts, name)
}

// Get returns the named user.
func (u *Users) Get(name string) (User, bool) {
	u.mu.RLock()
	defer u.mu.RUnlock()
	if a := u.accounts[name]; a != nil {
		return a.user(), true
	}
	return User{}, false
}

// List returns the users, sorted by name.
func (u *Users) List() (users []User) {
	u.each(func(a *account) { users = append(users, a.user()) })
	return users
}

// Authenticate returns the user with this name and password, or an error that wraps [ErrRefused].
// from is the address that the login comes from; pass the zero value if it is unknown. The error
// says why, for a log: do not show it to the caller.
func (u *Users) Authenticate(name, password string, from netip.Addr) (User, error) {
	user, _ := u.Get(name)
	if !user.Password.Matches(password) {
		return User{}, fmt.Errorf("%w: wrong name or password for user %q", ErrRefused, name)
	}
	if name == guest && !from.Unmap().IsLoopback() {
		return User{}, fmt.Errorf("%w: user %q can log in from loopback only", ErrRefused, name)
	}
	return user, nil
}

// Changed returns a channel that is closed at the next change of any user or permission.
func (u *Users) Changed() <-chan struct{} {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.changed == nil {
		u.changed = make(chan struct{})
	}
	return u.changed
}

func (u *Users) unlockChanged() {
	u.version.Add(1)
	if u.changed != nil {
		close(u.changed)
		u.changed = nil
	}
	u.mu.Unlock()
}

// update changes the named user's account.
func (u *Users) update(name string, change func(*account)) error {
	u.mu.Lock()
	defer u.unlockChanged()
	a := u.accounts[name]
	if a == nil {
		return fmt.Errorf("%w: %q", ErrNoUser, name)
	}
	change(a)
	return nil
}

// each visits the accounts in order of name.
func (u *Users) each(visit func(*account)) {
	u.mu.RLock()
	defer u.mu.RUnlock()
	for _, name := range sortedKeys(u.accounts) {
		visit(u.accounts[name])
	}
}

func (a *account) user() User {
	user := a.User
	user.Tags = slices.Clone(user.Tags)
	return user
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
