"""Questions to a help desk and their answers, each under the code page that Windows saves it in."""

from tests.stages.data.rig import qa

_TEXTS = {
    ("Polish", "cp1250"): """
Jak zmienić hasło do mojego konta? | Otwórz ustawienia i wybierz zakładkę „Bezpieczeństwo”.
Gdzie znajdę fakturę za zeszły miesiąc? | Wszystkie faktury są w historii płatności.
Czy mogę zwrócić towar bez paragonu? | Tak, jeśli pokażesz potwierdzenie przelewu.
Paczka przyszła uszkodzona, co mam zrobić? | Zrób zdjęcie i wyślij je do nas w ciągu tygodnia.
Kiedy otwieracie sklep w Łodzi? | W październiku, zaraz po zakończeniu remontu.
""",
    ("Czech", "cp1250"): """
Jak si mohu změnit heslo k účtu? | Otevřete nastavení a zvolte položku Zabezpečení.
Kde najdu fakturu za minulý měsíc? | Všechny faktury jsou v přehledu plateb.
Můžu vrátit zboží bez účtenky? | Ano, stačí ukázat výpis z banky.
Balík přišel poškozený, co mám dělat? | Vyfoťte ho a pošlete nám snímek do týdne.
Kdy otevřete prodejnu v Plzni? | V říjnu, hned po dokončení oprav.
""",
    ("Russian", "cp1251"): """
Как изменить пароль от учётной записи? | Откройте настройки и выберите «Безопасность».
Где найти счёт за прошлый месяц? | Все счета хранятся в истории платежей.
Можно ли вернуть товар без чека? | Да, если вы покажете выписку из банка.
Посылка пришла повреждённой, что делать? | Сфотографируйте её и напишите нам в течение недели.
Когда откроется магазин в Ярославле? | В октябре, сразу после ремонта.
""",
    ("French", "cp1252"): """
Comment changer le mot de passe de mon compte ? | Ouvrez les paramètres, puis « Sécurité ».
Où est la facture du mois dernier ? | Elle se trouve dans l’historique des paiements.
Puis-je être remboursé sans reçu ? | Oui, jusqu’à 50 €, avec un relevé bancaire.
Le colis est arrivé abîmé, que faire ? | Envoyez-nous une photo dès que possible.
Quand ouvrez-vous à Besançon ? | En août, au cœur de la vieille ville.
""",
    ("German", "cp1252"): """
Wie ändere ich das Passwort für mein Konto? | Öffnen Sie die Einstellungen unter „Sicherheit“.
Wo finde ich die Rechnung für März? | Alle Rechnungen stehen in der Übersicht.
Kann ich die Ware ohne Beleg zurückgeben? | Ja, ein Kontoauszug genügt.
Das Paket kam beschädigt an, was nun? | Schicken Sie uns möglichst bald ein Foto.
Wann öffnet das Geschäft in Gießen? | Im Frühjahr, gleich nach dem großen Umbau.
""",
    ("English", "cp1252"): """
How do I change my account’s password? | Open the settings and choose “Security”.
Where is last month’s invoice? | All invoices are in your payment history.
Can I return an item without a receipt? | Yes – up to £50, with a bank statement.
The parcel arrived damaged, what now? | Send us a photo within a week.
When does the café in Leeds open? | In October, once it’s been painted.
""",
    ("Turkish", "cp1254"): """
Hesabımın şifresini nasıl değiştiririm? | Ayarları açın ve Güvenlik bölümünü seçin.
Geçen ayın faturası nerede? | Bütün faturalar ödeme geçmişinde bulunur.
Ürünü fişsiz iade edebilir miyim? | Evet, banka dökümünü göstermeniz yeterlidir.
Paket hasarlı geldi, ne yapmalıyım? | Bir hafta içinde bize fotoğrafını gönderin.
İzmir mağazası ne zaman açılıyor? | Şubat ayında, tadilat biter bitmez.
""",
    ("Lithuanian", "cp1257"): """
Kaip pakeisti paskyros slaptažodį? | Atidarykite nustatymus ir pasirinkite skiltį „Sauga“.
Kur rasti praėjusio mėnesio sąskaitą? | Visos sąskaitos yra mokėjimų istorijoje.
Ar galiu grąžinti prekę be čekio? | Taip, jeigu parodysite banko išrašą.
Siuntinys atkeliavo pažeistas, ką daryti? | Per savaitę atsiųskite mums nuotrauką.
Kada atidarysite parduotuvę Šiauliuose? | Rugpjūtį, iš karto po remonto.
""",
    ("Latvian", "cp1257"): """
Kā nomainīt sava konta paroli? | Atveriet iestatījumus un izvēlieties sadaļu Drošība.
Kur atrast pagājušā mēneša rēķinu? | Visi rēķini ir maksājumu vēsturē.
Vai varu atdot preci bez čeka? | Jā, ja uzrādīsiet bankas izrakstu.
Sūtījums ir bojāts, ko man darīt? | Nedēļas laikā atsūtiet mums fotogrāfiju.
Kad atvērsiet veikalu Liepājā? | Jūnijā, tūlīt pēc remonta beigām.
""",
    ("Japanese", "shift_jis"): """
パスワードを変更するにはどうすればいいですか。 | 設定を開いて「セキュリティ」を選んでください。
先月の請求書はどこにありますか。 | 請求書はすべて支払い履歴に表示されます。
レシートがなくても返品できますか。 | はい、銀行の明細があれば可能です。
荷物が壊れて届きました。 | 一週間以内に写真を送ってください。
京都の店はいつ開きますか。 | 工事が終わる十月の予定です。
""",
    ("Chinese", "gbk"): """
怎样修改我的账户密码？ | 请打开设置，然后选择“安全”。
在哪里可以找到上个月的发票？ | 所有发票都在付款记录里。
没有收据可以退货吗？ | 可以，只要出示银行对账单。
包裹到的时候已经坏了，怎么办？ | 请在一周之内把照片发给我们。
成都的商店什么时候开业？ | 十月份，装修结束以后就开业。
""",
}
ROWS = {
    language: [qa(*line.split(" | ")) for line in text.strip().splitlines()]
    for (language, _), text in _TEXTS.items()
}
CODE_PAGES = dict(_TEXTS.keys())
