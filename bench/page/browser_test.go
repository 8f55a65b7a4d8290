package page

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren/admin"
)

// A tab shows the page of one broker. Anything that it logs, such as an exception, a failed
// request or a breach of the content security policy, fails the test.
type tab struct {
	t      *testing.T
	ctx    context.Context
	server *httptest.Server
	url    string

	mu       sync.Mutex
	expected string // what a logged message may contain
}

func findChromium(t *testing.T) string {
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	if os.Getenv("CI") != "" {
		t.Fatal("Chromium is not on the PATH")
	}
	t.Skip("Chromium is not on the PATH")
	return ""
}

// open mounts the page under a prefix, and logs in with credentials such as "guest:guest".
func open(t *testing.T, s *shop, credentials string) *tab {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(findChromium(t)), chromedp.DisableGPU,
		chromedp.WindowSize(1360, 900), chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-quic", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	handler, err := admin.New(s.broker, admin.Config{Users: s.users, AMQP: s.amqp})
	require.NoError(t, err)
	mux := http.NewServeMux()
	mux.Handle("/ops/broker/", http.StripPrefix("/ops/broker", handler))
	b := &tab{t: t, server: httptest.NewServer(mux)}
	t.Cleanup(b.server.Close)
	b.url = strings.Replace(b.server.URL, "://", "://"+credentials+"@", 1) + "/ops/broker/"

	ctx, closeBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	b.ctx = ctx
	var listening sync.WaitGroup
	t.Cleanup(func() {
		closeTab()
		closeBrowser()
		listening.Wait()
	})
	console := chromedp.Console(ctx)
	listening.Go(func() {
		for m, err := range console {
			if err != nil {
				return
			}
			b.mu.Lock()
			assert.True(t, b.expected != "" && strings.Contains(m.Text, b.expected), "the browser logged %s at %s:%d", m.Text, m.URL, m.Line+1)
			b.mu.Unlock()
		}
	})
	b.do(chromedp.Navigate(b.url))
	b.see("nav", "Overview")
	return b
}

func (b *tab) tolerate(logged string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.expected = logged
}

const patience = 30 * time.Second

func (b *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	require.NoError(b.t, chromedp.Do(ctx, steps...))
}

// eval runs a script, in which each %s is one of the arguments as a JavaScript value.
func eval[T any](b *tab, script string, args ...any) T {
	b.t.Helper()
	for i, arg := range args {
		args[i], _ = json.Marshal(arg)
	}
	result, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](fmt.Sprintf(script, args...)))
	require.NoError(b.t, err)
	return result
}

func (b *tab) visit(view string) { eval[string](b, `location.hash = %s`, "#/"+view) }

func (b *tab) until(what string, holds func() bool) {
	b.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.t.Fatalf("waited in vain for %s on this page:\n%s", what, eval[string](b, `document.body.innerText`))
		}
	}
}

const finder = `[...document.querySelectorAll(%s)].find(e => %s.every(text => e.textContent.includes(text)))`

// see waits for an element that has all the texts.
func (b *tab) see(selector string, texts ...string) {
	b.t.Helper()
	b.until(fmt.Sprintf("%s with %q", selector, texts), func() bool { return eval[bool](b, "!!"+finder, selector, append([]string{}, texts...)) })
}

func (b *tab) count(selector string) int {
	return eval[int](b, `document.querySelectorAll(%s).length`, selector)
}

// click uses the mouse, so it misses an element that is hidden or covered.
func (b *tab) click(selector string, texts ...string) {
	b.t.Helper()
	b.see(selector, texts...)
	at := eval[[2]float64](b, `(e => { e.scrollIntoView({block: 'center'}); const r = e.getBoundingClientRect(); return [r.x + r.width / 2, r.y + r.height / 2]; })(`+finder+`)`,
		selector, append([]string{}, texts...))
	b.do(chromedp.MouseClickXY(at[0], at[1]))
}

func (b *tab) write(selector, text string) {
	b.t.Helper()
	b.click(selector)
	eval[any](b, `document.activeElement.select() ?? 0`)
	b.do(chromedp.KeyEvent(text))
}
